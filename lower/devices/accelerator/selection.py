"""Derives the rules that offer a machine's tile operations to the e-graph.

Each says that a finish's meaning, applied to a product or a sum, equals a launch. It only adds an
alternative: whether the device or the host does the work is the cost model's choice.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Annotated, Any

from eggfuse.egraph import ops
from eggfuse.egraph.alternatives import Layout
from eggfuse.egraph.operators import elementwise, indexing, reductions
from eggfuse.egraph.patterns import Head
from eggfuse.egraph.quantise import forms
from eggfuse.egraph.term import Term
from eggfuse.lower.devices.accelerator import lowering
from eggfuse.lower.devices.accelerator.errors import DescriptionError, demand
from eggfuse.lower.devices.accelerator.launch import Offload
from eggfuse.lower.devices.accelerator.lowering import Epilogue, Launcher
from eggfuse.lower.devices.accelerator.operations import Operations
from eggfuse.lower.devices.accelerator.tiles import Finish, Product
from eggfuse.rules.heads import Contraction, Conv
from eggfuse.rules.placement import Offer
from eggfuse.rules.rewrite import Rewrite, Sides, rule
from eggfuse.rules.rule import Rule
from eggfuse.runtime.errors import RuleError
from eggfuse.runtime.types import DType

FAMILY = "offload"

_Pool = Annotated[Head, reductions.pool]
_View = Annotated[Head, indexing.permute, indexing.reshape, indexing.slice_, indexing.broadcast]
_Patches = Annotated[Head, indexing.pad, indexing.window]
_UNFOLDED = {"": 0, "_by_rows": 1, "_by_patches": 2}


def pools(finish: Finish) -> bool:
    return "pool" in inspect.signature(finish.meaning).parameters


def rules(operations: Operations, launch: Launcher) -> Iterator[Rule]:
    yield store_for_device
    tile = operations.product
    for finish in operations.finishes:
        declared = {*finish.parameters, *["pool"] * pools(finish)}
        _, *taken = inspect.signature(finish.meaning).parameters
        demand(
            set(taken) == declared and not declared & {"x", "w", "y", "bias", "contract"},
            f"Finish {finish.name}: its meaning takes {taken}, and it declares {sorted(declared)}."
            " They must agree, and x, w, y, bias and contract are taken",
        )
        for biased, suffix in itertools.product(
            (False, True)[: 1 + bool(operations.bias)], _UNFOLDED
        ):
            yield product_rule(finish, biased, suffix, tile, launch)
        if operations.can_add and not declared:
            yield from (sum_rule(finish, each, tile, launch) for each in (False, True))
    if tile.operand_dtype is DType.int8:
        yield from _FOR_INT8


def _widened(x: Term, tile: Product) -> Term:
    same = tile.sum_dtype is tile.operand_dtype
    return x if same else elementwise.cast(x, dtype=tile.sum_dtype)


def _named(
    name: str, doc: str, family: str, variables: dict[str, Any], sides: Callable[..., Sides]
) -> Rewrite:
    """Makes a rule of a function whose parameters are only known now."""
    kind = inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter(each, kind, annotation=variables[each]) for each in variables]
    vars(sides)["__signature__"] = inspect.Signature(parameters)
    sides.__name__, sides.__doc__ = name, doc
    try:
        return rule(family=family)(sides)
    except RuleError as error:
        raise DescriptionError(f"A meaning cannot be matched. {error}") from error


def product_rule(
    finish: Finish, biased: bool, suffix: str, tile: Product, launch: Launcher
) -> Rewrite:
    unfolded = _UNFOLDED[suffix]

    def sides(x: Term, w: Term, contract: Head, bias: Term | None = None, **rest: Any) -> Sides:
        product = contract(_widened(x, tile), _widened(w, tile))
        written = finish.meaning(
            product if bias is None else elementwise.add(product, bias), **rest
        )

        def launched() -> Term | None:
            parameters = {name: rest[name] for name in finish.parameters}
            epilogue = Epilogue(finish, written.dtype, bias, parameters, rest.get("pool"))
            # Patches are worth the host's time only if they fill blocks that channels leave empty,
            # or if the taps do not fit on the chip together.
            direct = lowering.contraction(product, x, w, epilogue, 0, tile, launch)
            if not unfolded or (direct is not None and x.shape[1] % tile.depth == 0):
                return None if unfolded else direct
            return lowering.contraction(product, x, w, epilogue, unfolded, tile, launch)

        return written, launched

    variables: dict[str, Any] = dict.fromkeys(
        ["x", "w", *["bias"] * biased, *finish.parameters], Term
    )
    variables["contract"] = Conv if unfolded or pools(finish) else Contraction
    variables |= {"pool": _Pool} if pools(finish) else {}
    name = f"offload_{'biased_' * biased}{finish.name}{suffix}"
    doc = f"The device does a product, {'its bias, ' * biased}and {finish.name}."
    return _named(name, doc, "im2col" if unfolded else FAMILY, variables, sides)


def sum_rule(finish: Finish, channels_last: bool, tile: Product, launch: Launcher) -> Rewrite:
    def sides(x: Term, y: Term) -> Sides:
        total = elementwise.add(_widened(x, tile), _widened(y, tile))
        written = finish.meaning(total)

        def launched() -> Term | None:
            epilogue = Epilogue(finish, written.dtype, None, {}, None)
            return lowering.addition(total, x, y, epilogue, channels_last, tile, launch)

        return written, launched

    name = f"offload_sum_{finish.name}{'_channels_last' * channels_last}"
    doc = f"The device does a sum and {finish.name}."
    return _named(name, doc, FAMILY, {"x": Term, "y": Term}, sides)


def _as_launched(term: Term) -> Iterator[tuple[Term, Layout]]:
    if isinstance(call := term.attrs.get("call"), Offload):
        pairs = zip((term, *term.operands), call.orders, strict=False)
        yield from ((each, Layout(order)) for each, order in pairs if order)


store_for_device = Offer(
    name="store_for_device",
    family=FAMILY,
    doc="A launch's operands and result may be stored as the device reads and writes them.",
    offers=_as_launched,
)


@rule(family=FAMILY, when=lambda x: x.dtype is DType.int8)
def widen_after_view(x: Term, view: _View) -> Sides:
    """A product's operand is seen to be int8 only if widening is the last thing done to it."""
    return view(forms.widen(x)), forms.widen(view(x))


@rule(family=FAMILY, when=lambda x: x.dtype is DType.int8 and x.ndim > 4)
def widen_after_patches(x: Term, patches: _Patches) -> Sides:
    """The same, so that im2col makes an int8 matrix product of a 3-D convolution."""

    def moved() -> Term | None:
        return None if patches.attrs.get("value") else forms.widen(patches(x))

    return patches(forms.widen(x)), moved


@rule(family=FAMILY, when=lambda x, pool: x.dtype is DType.int8 and pool.kind == "max")
def relu_before_pool(x: Term, pool: _Pool) -> Sides:
    """After a ReLU, a pooling unit may pad with zeros."""
    return ops.relu(pool(x)), pool(ops.relu(x))


@rule(family=FAMILY, when=lambda x: x.dtype is DType.int8)
def widen_product(x: Term, w: Term, contract: Contraction) -> Sides:
    """A product that wraps in int8 is the low byte of the product in int32."""
    return contract(x, w), ops.to(contract(forms.widen(x), forms.widen(w)), DType.int8)


@rule(family=FAMILY, when=lambda x: x.dtype in (DType.int32, DType.float32))
def clamp_to_relu(x: Term) -> Sides:
    """Clamping at zero is saturating, then a ReLU."""
    return ops.to(ops.clamp(x, 0, forms.LARGEST), DType.int8), ops.relu(forms.saturate(x))


_FOR_INT8 = (widen_after_view, widen_after_patches, widen_product, clamp_to_relu, relu_before_pool)
COMMON = (store_for_device, *_FOR_INT8)  # those that do not depend on the machine
