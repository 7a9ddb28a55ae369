"""Translates the nodes of an FX graph into terms."""

import inspect
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from eggfuse.egraph import aten, tensors
from eggfuse.egraph.capture import origin_of, written_by
from eggfuse.egraph.decompose import argument_nodes, decompose
from eggfuse.egraph.fallback import Results, fall_back, is_impure
from eggfuse.egraph.graph import Check, Origin
from eggfuse.egraph.operators import sources
from eggfuse.egraph.term import Term, flat, in_order
from eggfuse.runtime import dims
from eggfuse.runtime.errors import CaptureError, IllTyped
from eggfuse.runtime.program import Failure
from eggfuse.runtime.types import DType, TensorType

Values = dict[fx.Node, Any]

_PLACEMENT = ("device", "layout", "memory_format", "pin_memory")
_DEEPEST_DECOMPOSITION = 12


class Importer:
    """Gathers what a graph does besides computing its results."""

    def __init__(self) -> None:
        self.effects: list[Check | Term] = []
        self.origins: dict[Term, Origin] = {}
        self.constants: dict[Term, torch.Tensor] = {}

    def read(self, module: fx.GraphModule, arguments: Sequence[Any], depth: int = 0) -> Values:
        """Every node's value. Inside a decomposition (`depth` > 0) nothing may fall back."""
        given = iter(arguments)
        values: Values = {}
        for node in module.graph.nodes:
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "get_attr":
                values[node] = self._attribute(operator.attrgetter(str(node.target))(module))
            elif node.op == "output":
                values[node] = _arguments(node, values)[0][0]
            elif depth:
                values[node] = self._call(node, values, depth)
            else:
                values[node] = self._call_or_fall_back(node, values)
        return values

    def _attribute(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        dtype, shape = tensors.type_of(value)
        term = sources.weight(name=f"constant {len(self.constants)}", dtype=dtype, shape=shape)
        self.constants[term] = value
        return term

    def _call_or_fall_back(self, node: fx.Node, values: Values) -> Any:
        origin, effects = origin_of(node), len(self.effects)
        try:
            result = self._call(node, values, 0)
        except CaptureError as error:
            raise CaptureError(f"{origin}: {error}") from None
        except NotImplementedError as error:
            del self.effects[effects:]
            is_operator = isinstance(node.target, torch._ops.OperatorBase)
            result = fall_back(node, *_arguments(node, values), str(error) if is_operator else "")
            if is_impure(node):
                self.effects.append(result.whole if isinstance(result, Results) else result)
        made = [term for term in flat([result]) if isinstance(term, Term)]
        for place, effect in enumerate(self.effects[effects:], effects):
            if isinstance(effect, Check):
                error_type, message = effect.failure.error, f"{effect.failure.message} ({origin})"
                self.effects[place] = Check(effect.failed, Failure(error_type, message))
            made.append(effect.failed if isinstance(effect, Check) else effect)
        for term in in_order(made, lambda term: () if term in self.origins else term.operands):
            self.origins.setdefault(term, origin)
        return result

    def _call(self, node: fx.Node, values: Values, depth: int) -> Any:
        args, kwargs = _arguments(node, values)
        value = node.meta.get("val")
        if node.target is operator.getitem and isinstance(args[0], list | tuple):
            return args[0][args[1]]
        if isinstance(value, int | torch.SymInt) and not isinstance(value, bool):
            return tensors.dim_of(value)
        if node.target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            return self._inline(args[1], args[2:], depth)
        if node.target is torch.ops.higher_order.wrap_with_autocast and not args[2]:
            return self._inline(args[4], args[5:], depth)
        if not isinstance(node.target, torch._ops.OpOverload):
            raise NotImplementedError("it has no translation")
        expected = [tensors.type_of(each) for each in pytree.tree_leaves(value) if each is not None]
        operands = [x.type for x in flat([*args, *kwargs.values()]) if isinstance(x, Term)]
        if tensors.OBJECT in (*operands, *expected):
            raise NotImplementedError("a size depends on data, or a type is not supported")
        target = _out_of_place(node.target) if written_by(node) else node.target
        try:
            result = self._translate(target, args, kwargs, expected)
        except NotImplementedError:
            found = decompose(node, target) if depth < _DEEPEST_DECOMPOSITION else None
            if found is None:
                raise
            fed = [values[leaf] for leaf in argument_nodes(node)]
            result = self._inline(found, fed, depth + 1)
        if target is not node.target and isinstance(result, Term):
            result = result.to(expected[0].dtype)
        return _verified(result, expected)

    def _inline(self, module: fx.GraphModule, arguments: Sequence[Any], depth: int) -> Any:
        return self.read(module, arguments, depth)[module.graph.output_node()]

    def _translate(
        self, target: Any, args: Any, kwargs: dict[str, Any], expected: list[TensorType]
    ) -> Any:
        name, _, overload = target.__name__.partition(".")
        translation = aten.translation_of(name, overload) if target.namespace == "aten" else None
        if translation is None:
            raise NotImplementedError("it has no translation")
        keywords = {key: value for key, value in kwargs.items() if key not in _PLACEMENT}
        positional = [each for each in target._schema.arguments if not each.kwarg_only]
        defaults = [keywords.pop(each.name, each.default_value) for each in positional[len(args) :]]
        call = aten.Call(expected)
        try:
            result = translation(call, *args, *defaults, **keywords)
        except IllTyped as error:
            raise NotImplementedError(str(error)) from error
        except TypeError as error:
            if not _is_about_arguments(error):
                raise
            raise NotImplementedError("this overload has no translation") from error
        self.effects += call.checks
        return result


def _arguments(node: fx.Node, values: Values) -> tuple[Any, dict[str, Any]]:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    return args, dict(kwargs)


def _is_about_arguments(error: TypeError) -> bool:
    """Whether a translation was called wrongly, or a symbolic size met a Python branch."""
    frames = inspect.getinnerframes(error.__traceback__) if error.__traceback__ else []
    return "argument" in str(error) or frames[-1].function == "__bool__"


def _out_of_place(target: Any) -> Any:
    """The pure twin of an in-place operator, whose write capture has shown to be invisible."""
    name, _, overload = target.__name__.partition(".")
    name = name.replace("__i", "__") if name.endswith("__") else name.removesuffix("_")
    twin = getattr(getattr(torch.ops.aten, name, None), overload, None)

    def parameters(of: Any) -> list[str]:
        return [each.name for each in of._schema.arguments[1:]]

    if (
        target.namespace != "aten"
        or twin in (None, target)
        or parameters(twin) != parameters(target)
    ):
        raise NotImplementedError("it writes in place")
    return twin


def _verified(result: Any, expected: list[TensorType]) -> Any:
    """A translation that disagrees with PyTorch about a type is not trusted with the values."""
    made = [each for each in flat([result]) if each is not None]
    if len(made) != len(expected) or not all(map(_has_type, made, expected)):
        raise NotImplementedError("this use of it has no translation")
    # Capture may have a simpler spelling of the same symbolic size.
    respelled = iter([term.reshape(type.shape) for term, type in zip(made, expected, strict=True)])
    return pytree.tree_map_only(Term, lambda _: next(respelled), result)


def _has_type(value: Any, expected: TensorType) -> bool:
    if (
        not isinstance(value, Term)
        or value.dtype is not expected.dtype
        or value.dtype is DType.object
    ):
        return False
    return list(map(dims.example, value.shape)) == list(map(dims.example, expected.shape))
