"""What operator declarations share: the registry, and checks on types and attributes."""

from collections.abc import Callable, Iterable
from typing import Any

from eggfuse.egraph.term import Attributes, Operator, Role
from eggfuse.runtime.dims import Dim, Shape
from eggfuse.runtime.errors import IllTyped
from eggfuse.runtime.types import DType, TensorType

Typed = tuple[TensorType, Attributes]

OPERATORS: dict[str, Operator] = {}


class Traced:
    """Passes for a Python number, while a prover follows what a rule does with it."""

    def broadcast(self, other: Dim) -> Dim:
        """The common extent. Asking which of them is 1 would triple the cases for each axis."""
        raise NotImplementedError


def register(declared: Operator) -> Operator:
    assert declared.name not in OPERATORS, f"{declared.name} is declared twice"
    OPERATORS[declared.name] = declared
    return declared


def operator(
    role: Role, arity: int | None, **fields: Any
) -> Callable[[Callable[..., Typed]], Operator]:
    """Declares an operator by decorating its type rule, which gives it its name."""
    return lambda infer: register(
        Operator(infer.__name__.rstrip("_"), role, infer, arity=arity, **fields)
    )


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise IllTyped(complaint)


def common_dtype(*types: TensorType) -> DType:
    dtype = types[0].dtype
    require(all(each.dtype is dtype for each in types), "the dtypes differ")
    return dtype


def computable(*types: TensorType) -> DType:
    """The operands' dtype. Half types are for storage: arithmetic needs a cast first."""
    dtype = common_dtype(*types)
    require(not dtype.is_half and dtype is not DType.object, f"no arithmetic on {dtype}")
    return dtype


def floating(*types: TensorType) -> DType:
    dtype = computable(*types)
    require(dtype.is_float, "needs floating-point operands")
    return dtype


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"no axis {axis}")
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    found = [axis_of(axis, rank) for axis in axes]
    require(len(set(found)) == len(found), "an axis is repeated")
    return tuple(found)


def with_extent(shape: Shape, axis: int, extent: Dim) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Dim] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for place, extent in enumerate(shape, len(result) - len(shape)):
            if isinstance(extent, Traced):
                result[place] = extent.broadcast(result[place])
            elif isinstance(known := result[place], Traced):
                result[place] = known.broadcast(extent)
            elif known == 1:
                result[place] = extent
            else:
                require(extent in (1, result[place]), "the shapes do not broadcast")
    return tuple(result)
