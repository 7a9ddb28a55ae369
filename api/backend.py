"""The `torch.compile` backend: `torch.compile(model, backend="eggfuse")`."""

import contextlib
import dataclasses
import functools
import inspect
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.export import Dim
from torch.utils import _pytree as pytree

from eggfuse.dynamo_guards import add_missing_guards
from eggfuse.frontends.torch import internals, tensors
from eggfuse.frontends.torch.boundary import Imported
from eggfuse.model.arguments import OtherStrides
from eggfuse.model.compiling import compile_model
from eggfuse.model.runner import Runner
from eggfuse.options import Options, check_options
from eggfuse.pipeline import COMPILING, Compiled
from eggfuse.progress import Progress
from eggfuse.runtime.errors import CaptureError, InputError, UnsupportedError, unknown

_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {},  # a graph is one native call already
    "max-autotune": {"tune": True},
    "max-autotune-no-cudagraphs": {"tune": True},
}
_MOST_PROGRAMS = 8  # for one graph, which needs one for each value of its float arguments


class _Backend:
    """Dynamo calls `reset` from `torch.compiler.reset()`."""

    __name__ = "eggfuse"

    def __init__(self) -> None:
        self._said: set[str] = set()

    def __call__(
        self,
        graph: fx.GraphModule,
        examples: Sequence[Any],
        mode: str = "default",
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        if mode not in _MODES:
            raise unknown("mode", mode, _MODES)
        known = inspect.signature(check_options).parameters.keys() - {"dynamic_shapes"}
        for name in (options or {}).keys() - known:
            raise unknown("option", name, known)
        checked = check_options(**{**_MODES[mode], **(options or {})})
        add_missing_guards()
        if reason := _needs_pytorch(graph):
            self._give_up(checked, UnsupportedError(reason))
            return graph.forward
        return _Graph(graph, examples, checked, functools.partial(self._give_up, checked))

    def reset(self) -> None:
        self._said.clear()

    def _give_up(self, options: Options, error: Exception) -> None:
        if options.strict:
            raise error
        if str(error) not in self._said:
            self._said.add(str(error))
            warnings.warn(f"eggfuse leaves a graph to PyTorch. {error}", stacklevel=2)


backend = _Backend()


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _needs_pytorch(graph: fx.GraphModule) -> str | None:
    computed = [node for node in graph.graph.nodes if node.op != "placeholder"]
    if any(getattr(x, "grad_fn", None) for x in pytree.tree_leaves(list(map(_example, computed)))):
        return "It needs gradients. For inference, call the model under torch.no_grad()."
    if torch.is_autocast_enabled("cpu"):
        return "It runs under autocast."
    return None


class _Float(NamedTuple):
    """Dynamo passes a float that may vary as a tensor, and the graph starts by unwrapping it."""

    value: float

    def item(self) -> float:
        return self.value


class _Places(NamedTuple):
    """Where each kind of input is among a graph's. Sizes that a tensor has are in none of them."""

    weights: list[int]
    floats: list[int]
    arguments: list[int]
    sizes: dict[int, tuple[int, int]]  # the place of that tensor, and the axis


def _places(nodes: Sequence[fx.Node], examples: Sequence[Any]) -> _Places:
    places = _Places([], [], [], {})
    axes = {
        size.node.expr: (place, axis)
        for place, node in enumerate(nodes)
        for axis, size in enumerate(getattr(_example(node), "shape", ()))
        if isinstance(size, torch.SymInt)
    }
    for place, (node, given) in enumerate(zip(nodes, examples, strict=True)):
        value, type = _example(node), tensors.type_of(_example(node))
        is_owned = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
        unwrapped = all(user.target == "item" for user in node.users)
        if isinstance(value, torch.SymInt) and value.node.expr in axes:
            places.sizes[place] = axes[value.node.expr]
        elif getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False) and unwrapped:
            places.floats.append(place)
        elif (is_owned or isinstance(given, nn.Parameter)) and type.is_static:
            places.weights.append(place)
        else:
            places.arguments.append(place)
    return places


class _Model(nn.Module):
    """The graph as a model that owns its weights."""

    def __init__(self, graph: fx.GraphModule, places: _Places, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.graph, self.places, self.count = graph, places, len(inputs)
        self.floats = {place: inputs[place].item() for place in places.floats}
        for place in places.weights:
            self.register_buffer(_weight_name(place), inputs[place].detach())

    def forward(self, *arguments: Any) -> Any:
        inputs: dict[int, Any] = dict(zip(self.places.arguments, arguments, strict=True))
        inputs |= {place: getattr(self, _weight_name(place)) for place in self.places.weights}
        inputs |= {place: _Float(value) for place, value in self.floats.items()}
        inputs |= {place: inputs[at].shape[axis] for place, (at, axis) in self.places.sizes.items()}
        with fx.traceback.preserve_node_meta():  # so that messages name the user's lines
            return fx.Interpreter(self.graph).run(*(inputs[place] for place in range(self.count)))


def _weight_name(place: int) -> str:
    return f"weight {place}"


class _Prepared(NamedTuple):
    runner: Runner
    addresses: list[int]
    watchers: list[weakref.ref[torch.Tensor]]


class _Program:
    """Code, and the weights of each model that runs it: Dynamo gives like layers one graph."""

    def __init__(self, compiled: Compiled[Imported], places: list[int]) -> None:
        self._places = {_weight_name(place): at for at, place in enumerate(places)}
        imported = compiled.imported
        self._weights = [term for term in imported.weights if term.attrs["name"] in self._places]
        self._state = imported.graph.inputs[len(imported.graph.inputs) - len(imported.state) :]
        constants = {term: x for term, x in imported.weights.items() if term not in self._weights}
        # Dynamo has guards of its own, and these would keep the first model's tensors alive.
        bare = dataclasses.replace(imported, weights=constants, followed={}, state=(), guards=None)
        self._compiled = dataclasses.replace(compiled, imported=bare)
        self._prepared: dict[tuple[int, ...], _Prepared] = {}
        self._lock, self._has_run = threading.Lock(), False

    def runner(self, weights: list[torch.Tensor]) -> Runner | None:
        """None if other values of the weights were compiled in."""
        key, addresses = tuple(map(id, weights)), list(map(internals.address, weights))
        with self._lock:
            found = self._prepared.get(key)
            if found is None or found.addresses != addresses:
                if self._compiled.is_baked and self._has_run:
                    return None
                self._has_run = True
                watchers = [
                    weakref.ref(x, lambda _: self._prepared.pop(key, None)) for x in weights
                ]
                found = self._prepared[key] = _Prepared(self._prepare(weights), addresses, watchers)
        return found.runner if found.runner.is_current() else None

    def _prepare(self, weights: list[torch.Tensor]) -> Runner:
        # An alias shares its tensor's memory, and lets the tensor die, which frees the runner.
        aliases = {name: weights[at].detach() for name, at in self._places.items()}
        imported = self._compiled.imported
        followed = {term: aliases[term.attrs["name"]] for term in self._weights}
        imported = dataclasses.replace(
            imported,
            weights=imported.weights | {term: tensors.pairs_of(x) for term, x in followed.items()},
            followed=followed,
            state=tuple(aliases[term.attrs["name"]] for term in self._state),
        )
        return Runner(dataclasses.replace(self._compiled, imported=imported), None)


class _Graph:
    """One of Dynamo's graphs. Its first call compiles it, once Dynamo's tracing is over."""

    def __init__(
        self,
        graph: fx.GraphModule,
        examples: Sequence[Any],
        options: Options,
        give_up: Callable[[Exception], None],
    ) -> None:
        nodes = graph.graph.find_nodes(op="placeholder")
        self._graph, self._give_up = graph, give_up
        self._places = _places(nodes, examples)
        shapes = [_dynamic_shape(_example(nodes[place])) for place in self._places.arguments]
        dynamic = {"arguments": tuple(shapes)} if any(shapes) else None
        self._options = dataclasses.replace(options, dynamic_shapes=dynamic)
        switches = graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
        self._leaves_grad = switches[-1].args[0] if switches else None
        self._programs: dict[str, list[_Program] | None] = {}  # for each value of the floats

    def __call__(self, *inputs: Any) -> Any:
        had_grad = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)
        try:
            arguments = tuple(map(inputs.__getitem__, self._places.arguments))
            for runner in self._runners(inputs):
                with contextlib.suppress(OtherStrides):
                    result = runner(arguments, {})
                    had_grad = had_grad if self._leaves_grad is None else self._leaves_grad
                    return result
        except InputError as error:  # nothing has run yet
            self._give_up(error)
        finally:
            torch._C._set_grad_enabled(had_grad)
        return self._graph.forward(*inputs)

    def _runners(self, inputs: Sequence[Any]) -> Iterator[Runner]:
        """Those that there are, and then a new one. Dynamo may give a graph several strides."""
        key = repr([inputs[place].item() for place in self._places.floats])
        if key not in self._programs and len(self._programs) == _MOST_PROGRAMS:
            self._give_up(UnsupportedError("A float argument keeps changing; make it a tensor."))
        elif (programs := self._programs.setdefault(key, [])) is not None:
            weights = [inputs[place] for place in self._places.weights]
            yield from filter(None, (each.runner(weights) for each in programs))
            program = self._compile(inputs)
            self._programs[key] = [program, *programs][:_MOST_PROGRAMS] if program else None
            if program and (runner := program.runner(weights)):
                yield runner
                self._programs[key] = None
                self._give_up(UnsupportedError("It reads the strides of a dynamic tensor."))

    def _compile(self, inputs: Sequence[Any]) -> _Program | None:
        model, progress = _Model(self._graph, self._places, inputs), Progress()
        arguments = tuple(inputs[place] for place in self._places.arguments)
        try:
            with COMPILING, progress.shown():
                compiled = compile_model(model, arguments, {}, self._options, progress)
        except (CaptureError, UnsupportedError) as error:
            self._give_up(error)
            return None
        return _Program(compiled, self._places.weights)


def _dynamic_shape(example: Any) -> Any:
    if isinstance(example, torch.SymInt):
        return Dim.AUTO
    sizes = enumerate(getattr(example, "shape", ()))
    return {axis: Dim.AUTO for axis, size in sizes if isinstance(size, torch.SymInt)} or None
