"""Checks the arguments of an ONNX model against what its file declares."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from eggfuse.egraph.onnx import Argument, Bounds, Port
from eggfuse.egraph.onnx.elements import Element
from eggfuse.egraph.tensors import to_tensor
from eggfuse.runtime.errors import InputError, OptionError, unknown
from eggfuse.runtime.types import Array


def size_names(ports: Sequence[Port]) -> list[str]:
    return list(dict.fromkeys(n for port in ports for n in port.shape or () if isinstance(n, str)))


def check_bounds(ports: Sequence[Port], shapes: Any) -> Bounds:
    """Reads `dynamic_shapes`: for a size's name, an int, a pair or a `torch.export.Dim`."""
    if not isinstance(shapes, Mapping):
        raise OptionError(
            "For an ONNX model, dynamic_shapes maps the names of sizes to numbers or ranges, or is"
            f" False to fix them all; not {shapes!r}"
        )
    bounds = {}
    for name, given in shapes.items():
        if name not in (names := size_names(ports)):
            raise unknown("size", name, names)
        if isinstance(given, torch.export.Dim):
            given = given.min, given.max if isinstance(given.max, int) else None
        match (given, given) if isinstance(given, int) else given:
            case (int(low), int() | None as high) if 0 <= low <= (low if high is None else high):
                bounds[name] = low, high
            case _:
                raise OptionError(
                    f"The size {name!r} must be a number or a range (least, most), not {given!r}"
                )
    return bounds


def in_order(ports: Sequence[Port], args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """An argument for each input. A single dict stands for keywords, as names may be any text."""
    names = [port.name for port in ports]
    if len(args) == 1 and isinstance(args[0], Mapping):
        named, args = {**args[0], **named}, []
    takes = f"The model takes ({', '.join(names)})"
    if len(args) > len(names):
        raise InputError(f"{takes}, but got {len(args)} arguments")
    given = dict(zip(names, args, strict=False))
    for name in named:
        if name in given or name not in names:
            raise InputError(f"{takes}, but got {name!r}{' twice' * (name in given)}")
    given.update(named)
    for port in ports:
        if port.name not in given and not port.form.is_optional:
            raise InputError(f"{takes}, but did not get {port.name!r}")
    return list(map(given.get, names))


def checked(ports: Sequence[Port], given: Sequence[Any], bounds: Bounds) -> list[Argument]:
    """As arrays of the types that hold the model's."""
    sizes: dict[str, int] = {}
    arguments: list[Argument] = []
    for port, value in zip(ports, given, strict=True):
        if value is None and port.form.is_optional:
            arguments.append(None)
        elif not port.form.is_sequence:
            arguments.append(array := _array(port, value))
            _check_shape(port, array.shape, sizes, bounds)
        elif isinstance(value, list | tuple):
            arguments.append([_array(port, each) for each in value])
        else:
            raise _wrong(port, "type", "a list", type(value).__name__)
    return arguments


def _wrong(port: Port, what: str, wanted: object, got: object) -> InputError:
    return InputError(f"Input {port.name!r} has the wrong {what}: expected {wanted}, got {got}")


def _array(port: Port, value: Any) -> Array:
    element = port.form.element
    if not isinstance(value, torch.Tensor | np.ndarray | np.generic):
        raise _wrong(port, "type", "a NumPy array or a tensor", type(value).__name__)
    dtype = str(value.dtype).removeprefix("torch.")
    if dtype != element.numpy.name:
        raise _wrong(port, "dtype", element, dtype)
    if isinstance(value, torch.Tensor):
        if not value.is_cpu or value.layout is not torch.strided or value.is_nested:
            raise _wrong(port, "kind", "a dense CPU tensor", f"{value.layout} on {value.device}")
        bits = value.detach().resolve_neg().view(getattr(torch, f"int{8 * value.itemsize}"))
        value = bits.numpy().view(element.numpy)
    if element.numpy == np.uint64 and (value >> np.uint64(63)).any():
        raise InputError(f"Input {port.name!r}: a UINT64 of 2**63 or more is not supported")
    return np.asarray(value).astype(element.held.numpy, copy=False)


def _check_shape(port: Port, shape: tuple[int, ...], sizes: dict[str, int], bounds: Bounds) -> None:
    if port.shape is None:
        return
    for name, extent in zip(port.shape, shape, strict=False):
        if isinstance(name, str) and len(shape) == len(port.shape):
            low, high = bounds.get(name, (0, None))
            if extent < low or (high is not None and extent > high):
                span = f"at least {low}" if high is None else f"from {low} to {high}"
                raise _wrong(port, f"size for {name}", low if low == high else span, extent)
            sizes.setdefault(name, extent)
    if shape != tuple(sizes.get(n, n) if isinstance(n, str) else n for n in port.shape):
        wanted = (f"{n}={sizes[n]}" if n in sizes else str(n) for n in port.shape)
        raise _wrong(port, "shape", f"({', '.join(wanted)})", shape)


def as_tensors(arguments: Sequence[Argument]) -> tuple[Any, ...]:
    """They share the arrays' memory where they can."""
    return tuple(
        list(as_tensors(x)) if isinstance(x, list) else x if x is None else to_tensor(x, True)
        for x in arguments
    )


def as_result(value: Any, element: Element, as_tensor: bool) -> Any:
    """A program's output, in the type that the model declares."""
    if not isinstance(value, torch.Tensor):
        return value and [as_result(each, element, as_tensor) for each in value]
    if as_tensor and not element.is_widened:
        return value
    bits = value.view(getattr(torch, f"int{8 * value.itemsize}")).numpy()
    array = bits.view(element.held.numpy).astype(element.numpy, copy=False)
    # PyTorch has names for the types narrower than a byte, but cannot compute with them.
    if as_tensor and element.numpy.name.startswith(("float8", "uint16", "uint32", "uint64")):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, str(element)))
    return value if as_tensor else array
