"""Translates the nodes of an FX graph into terms."""

import itertools
import operator
from collections import ChainMap
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils import _pytree as pytree

from eggfuse.egraph import ops
from eggfuse.egraph.graph import Check, Origin, measured_by
from eggfuse.egraph.operators import sources
from eggfuse.egraph.ops.random import Generator
from eggfuse.egraph.regions import Body
from eggfuse.egraph.term import Term, flat, subterms
from eggfuse.frontends import limits
from eggfuse.frontends.assumptions import Assumption, as_checks, equal, is_on_data, of_terms
from eggfuse.frontends.torch import (
    assumptions,
    aten,
    data_sizes,
    extents,
    flow,
    sizes,
    strides,
    tensors,
)
from eggfuse.frontends.torch.capture import paths
from eggfuse.frontends.torch.capture.lines import origin_of, refuse_in_a_layer
from eggfuse.frontends.torch.decompose import Decomposer, argument_nodes
from eggfuse.frontends.torch.fallback import Results, fall_back, is_impure
from eggfuse.frontends.torch.forks import Fork
from eggfuse.frontends.torch.writes import named_arguments, sees_strides, written_by
from eggfuse.runtime import capacity, dims
from eggfuse.runtime.errors import UnsupportedError
from eggfuse.runtime.program import Failure
from eggfuse.runtime.types import DType, TensorType

Values = dict[fx.Node, Any]

_PLACEMENT = ("device", "layout", "memory_format", "pin_memory")
_DEEPEST_DECOMPOSITION = 12
_PLUMBING = (torch.ops.aten.sym_size.int, torch.ops.aten._assert_scalar.default)
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_HIGHER = torch.ops.higher_order
_TAKE_NUMBERS = ("index", "other", "s", "fill_value")  # as terms, where the schema has no tensor
_OTHER_TWINS = {"bernoulli_.float": "bernoulli.p", "normal_.default": "normal_functional.default"}
_TAKE_PLACES, _PLACED = ("start", "end"), ("aten.slice.", "aten.narrow.", "aten.arange.")


class _Nested(NotImplementedError):
    """An operator inside a decomposition or a branch could not be translated."""


class _Scope(NamedTuple):
    may_fall_back: bool = True
    decompositions: int = 0  # how many enclose it
    line: str = ""  # of the loop or branch that it is in: capture keeps none inside


_MODEL = _Scope()


class Importer:
    """Gathers what a graph does besides computing its results."""

    def __init__(self, random: Generator | None = None) -> None:
        """Without `random`, PyTorch runs the operators that draw."""
        self._random = random
        self.left_draws = False  # whether it has to
        self.effects: list[Check | Term] = []
        self.assumptions: list[Assumption] = []
        self.origins: dict[Term, Origin] = {}
        self.constants: dict[Term, torch.Tensor] = {}
        self._decomposer = Decomposer(draws=random is not None)
        self.sizes = data_sizes.DataSizes()
        self._seen: set[Term] = set()  # whose measured sizes are known to fit
        self._located: set[Failure] = set()  # those whose messages name a line already
        self._forks: list[tuple[Fork, set[Term]]] = []  # the open ones, with what had been seen
        self._looped: dict[Any, tuple[Any, list[Term]]] = {}  # results, and the loops behind them

    def read(
        self, module: fx.GraphModule, arguments: Sequence[Any], scope: _Scope = _MODEL
    ) -> Values:
        """Every node's value."""
        given = iter(arguments)
        values: Values = {}
        for node in module.graph.nodes:
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "get_attr":
                values[node] = self._attribute(operator.attrgetter(str(node.target))(module))
            elif node.op == "output":
                values[node] = _arguments(node, values)[0][0]
            elif node.target in paths.MARKS:
                values[node] = self._mark(node, values)
            elif wrapped := _wrapped(node, values):
                values[node] = self._inline(*wrapped, scope)
            elif scope.may_fall_back:
                values[node] = self._call_or_fall_back(node, values)
            else:
                effects = len(self.effects)
                try:
                    values[node] = self._call(node, values, scope)
                except NotImplementedError as error:
                    if isinstance(error, _Nested | aten.InTraining):
                        raise
                    raise _Nested(f"it needs {origin_of(node).operator}, and {error}") from error
                if not scope.decompositions:
                    self._locate(origin_of(node)._replace(line=scope.line), values[node], effects)
        return values

    def _mark(self, node: fx.Node, values: Values) -> list[Term] | None:
        """One of those that capture puts around the two ways of a Python branch."""
        _, *args = _arguments(node, values)[0]
        if node.target is paths.FORK:
            made = [x for x in (*_leaves(list(values.values())), *self.effects) if type(x) is Term]
            fork = Fork(args[0], set(subterms(made)), self.effects, self.sizes)
            self._forks.append((fork, set(self._seen)))
            return None
        fork, seen = self._forks[-1]
        self._seen = set(seen)
        if node.target is paths.FAIL:
            fork.fail(*args)
        elif node.target is paths.OTHERWISE:
            fork.end_way()
        if node.target is not paths.JOIN:
            return None
        self._forks.pop()
        try:
            results = fork.join(args[0], args[1], self.origins)
        except NotImplementedError as error:
            raise UnsupportedError(
                f"Cannot compile a branch on a size from data: {error}"
            ) from None
        self.sizes.learn(node.meta["val"], results)
        return results

    def _attribute(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        dtype, shape = tensors.type_of(value)
        if dtype is DType.object or isinstance(value, torch._subclasses.FakeTensor):
            raise NotImplementedError("a constant has no values that can be read")
        term = sources.weight(name=f"constant {len(self.constants)}", dtype=dtype, shape=shape)
        self.constants[term] = value
        return term

    def _call_or_fall_back(self, node: fx.Node, values: Values) -> Any:
        origin, effects, assumed = origin_of(node), len(self.effects), len(self.assumptions)
        mark = self.sizes.mark()
        try:
            try:
                result = self._call(node, values, _MODEL)
            except NotImplementedError as error:
                del self.effects[effects:], self.assumptions[assumed:]
                self.sizes.forget(mark)
                result = self._fall_back(node, values, error)
        except UnsupportedError as error:
            raise UnsupportedError(f"Cannot compile {origin}: {error}") from None
        self._locate(origin, result, effects)
        return result

    def _locate(self, origin: Origin, result: Any, effects: int) -> None:
        """Notes where a result came from, and the effects after the first so many."""
        made = [term for term in _leaves(result) if isinstance(term, Term)]
        for place, effect in enumerate(self.effects[effects:], effects):
            if isinstance(effect, Check) and effect.failure not in self._located:
                failure = Failure(effect.failure.error, f"{effect.failure.message} ({origin})")
                self.effects[place] = Check(effect.failed, failure)
                self._located.add(failure)
            made.append(effect.failed if isinstance(effect, Check) else effect)
        for term in subterms(made, down_to=self.origins):
            self.origins.setdefault(term, origin)

    def _fall_back(self, node: fx.Node, values: Values, error: NotImplementedError) -> Any:
        if isinstance(error, aten.InTraining):
            refuse_in_a_layer(node, str(error))
        if self._forks:
            raise UnsupportedError(
                f"{error}, and PyTorch cannot run part of a model that branches on a size from data"
            )
        is_operator = (
            isinstance(node.target, torch._ops.OperatorBase) and node.target not in _PLUMBING
        )
        # At a size of 1, a squeeze gives another shape than capture says, and so may its readers.
        operands = flat([values[each] for each in node.all_input_nodes])
        is_unsure = "squeeze" in str(node.target) or any(map(_is_object, operands))
        with sizes.measured({} if is_unsure else self.sizes.known):
            result = fall_back(node, values, str(error) if is_operator else "")
        self.left_draws |= flow.draws(node)
        if is_impure(node):
            self.effects.append(result.whole if isinstance(result, Results) else result)
        return result

    def _call(self, node: fx.Node, values: Values, scope: _Scope) -> Any:
        args, kwargs = _arguments(node, values)
        value = node.meta.get("val")
        if data_sizes.is_about_offsets(node):
            return None
        if node.target is operator.getitem and isinstance(args[0], list | tuple):
            return args[0][args[1]]
        if any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
            raise NotImplementedError("it draws from a torch.Generator of the model's own")
        operands = [x.type for x in flat([*args, *kwargs.values()]) if isinstance(x, Term)]
        # Capture may have replaced a number from data by what a later assertion says that it is.
        from_data = tensors.OBJECT in operands or any(map(_is_tensor, node.all_input_nodes))
        is_counted = tensors.OBJECT not in operands and any(
            _is_counted(each, values) for each in node.all_input_nodes
        )
        if node.target is torch.ops.aten._assert_scalar.default:
            if args[0] is True or (is_counted and data_sizes.is_mistaken_bound(node.args[0])):
                return None
            if is_counted:
                return self.effects.append(Check(~args[0], Failure(RuntimeError, args[1])))
            return self._assume(node.args[0], from_data)
        if flow.is_flow(node.target) and tensors.OBJECT not in operands and not kwargs:
            return self._flow(node, args, scope)
        if isinstance(value, _NUMBERS):
            is_item = node.target in flow.ITEM and tensors.OBJECT not in operands
            if is_counted or is_item:
                self.sizes.note(value, number := flow.number(node.target, args))
                return number
            if (answer := data_sizes.compared(node.target, args)) is not None:
                return answer
            if from_data and not str(node.target).startswith("aten.sym_"):
                raise NotImplementedError("its value depends on data")
            self.assumptions += assumptions.of_number(value)
            if isinstance(value, torch.SymInt):
                return sizes.dim_of(value)
            return value if isinstance(value, int | float) else sizes.scalar_of(value)
        if tensors.OBJECT not in operands:
            values = self._with_sizes(node, values)
        tensor_results = [x for x in pytree.tree_leaves(value) if x is not None]
        is_measured = tensors.OBJECT not in operands and self.sizes.unknown_in(tensor_results)
        expected = [] if is_measured else list(map(tensors.part_type_of, tensor_results))
        if tensors.OBJECT in (*operands, *expected):
            raise NotImplementedError("PyTorch holds an operand, or a type is not supported")
        for each in expected:
            limits.check_tensor(each)
        if not isinstance(node.target, torch._ops.OpOverload):
            raise NotImplementedError("it has no translation")
        is_empty = expected and all(0 in each.shape for each in expected)
        if is_empty and node.target.namespace == "aten":
            return pytree.tree_map_only(torch.Tensor, _empty, value)
        target = _out_of_place(node.target) if written_by(node) else node.target
        effects, assumed = len(self.effects), len(self.assumptions)
        try:
            result = self._translate_agreeing(node, target, values, expected)
        except NotImplementedError as error:
            if isinstance(error, aten.InTraining) and self._random is None:
                raise
            deeper = _Scope(False, scope.decompositions + 1)
            found = None
            if deeper.decompositions <= _DEEPEST_DECOMPOSITION:
                found = self._decomposer.trace(node, target)
            if found is None:
                raise
            self.assumptions += found.assumptions
            extents = [extent for each in operands for extent in each.shape]
            with self.sizes.own_symbols():
                given = [values[each] for each in argument_nodes(node)]
                try:
                    result = self._inline(found.module, given, deeper)
                except _Nested as nested:
                    raise (error if capacity.measured_in(*extents) else nested) from None
        if target is not node.target and isinstance(result, Term) and expected:
            result = result.to(expected[0].dtype)
        self.sizes.learn(value, result)
        result = self._verified(result, value)
        if self.sizes.measurer.mark():
            self._check_sizes(node, args, result, effects, assumed)
        return result

    def _with_sizes(self, node: fx.Node, values: Values) -> Values:
        """Measures the numbers from data that it takes as sizes, and gives it those sizes."""
        counted = [each for each in node.all_input_nodes if _is_counted(each, values)]
        if not counted or not isinstance(node.target, torch._ops.OpOverload):
            return values
        kinds = {each.name: str(each.type) for each in node.target._schema.arguments}
        as_terms = (*_TAKE_NUMBERS, *_TAKE_PLACES)
        wanted = [
            each
            for name, given in named_arguments(node).items()
            for each in flat([given])
            if each in counted and name not in as_terms and "int" in kinds[name]
        ]
        numbers = [node.meta.get("val"), *(each.meta["val"] for each in wanted)]
        self.sizes.measure_numbers(numbers, self.effects)
        own = {each: values[each] for each in node.all_input_nodes}
        return own | {each: sizes.dim_of(each.meta["val"]) for each in wanted}

    def _check_sizes(
        self, node: fx.Node, args: Sequence[Any], result: Any, effects: int, assumed: int
    ) -> None:
        """Turns what the node needs of measured sizes into checks, each before its first use."""
        on_data = list(filter(is_on_data, self.assumptions[assumed:]))
        self.assumptions[assumed:] = [x for x in self.assumptions[assumed:] if x not in on_data]
        roots = [each for each in _leaves(result) if isinstance(each, Term)]
        terms = [x for x in subterms(roots, down_to=self._seen) if x not in self._seen]
        self._seen.update(terms)
        checks = [*data_sizes.refuse_empty(node, args), *as_checks(on_data)]
        own = enumerate(self.effects[effects:], effects + 1)
        at = max((at for at, x in own if isinstance(x, Term) and measured_by(x)), default=effects)
        self.effects[at:at] = [*checks, *as_checks(of_terms(terms, measured=True))]

    def _inline(self, module: fx.GraphModule, arguments: Sequence[Any], scope: _Scope) -> Any:
        return self.read(module, arguments, scope)[module.graph.output_node()]

    def _assume(self, asserted: Any, from_data: bool) -> None:
        truth = asserted.meta.get("val") if isinstance(asserted, fx.Node) else asserted
        if isinstance(truth, torch.SymBool) and not from_data:
            self.assumptions.append(assumptions.of_condition(truth.node.expr, truth.node.shape_env))
        elif not (data_sizes.is_mistaken_bound(asserted) if from_data else truth):
            raise NotImplementedError("its condition depends on data")

    def _flow(self, node: fx.Node, args: Sequence[Any], scope: _Scope) -> list[Term]:
        inner = scope._replace(may_fall_back=False, line=scope.line or origin_of(node).line)

        def read(module: fx.GraphModule, arguments: Sequence[Any]) -> Body:
            first, mark, seen = len(self.effects), self.sizes.mark(), set(self._seen)
            results = self._inline(module, arguments, inner)
            self.sizes.forget(mark)
            self._seen = seen
            effects, self.effects[first:] = self.effects[first:], []
            return Body(results, effects)

        random = self._random if flow.draws(node) else None
        translator = flow.Flow(read, self.origins, random)
        results, effects = translator.translate(node.target.__name__, args)  # type: ignore[union-attr]
        self.effects += effects
        return [
            self._verified(result, value) if isinstance(value, torch.Tensor) else result
            for result, value in zip(results, node.meta["val"], strict=True)
        ]

    def _translate_agreeing(
        self, node: fx.Node, target: Any, values: Values, expected: list[TensorType]
    ) -> Any:
        effects, assumed, mark = len(self.effects), len(self.assumptions), self.sizes.mark()

        def attempt(operands: Values) -> Any:
            del self.effects[effects:], self.assumptions[assumed:]
            self.sizes.forget(mark)
            known: Any = ChainMap(operands, values)
            return self._translate(node, target, known, expected)

        result, equalities = extents.agreeing(attempt, {x: values[x] for x in node.all_input_nodes})
        self.assumptions += equalities
        return result

    def _translate(
        self, node: fx.Node, target: Any, values: Values, expected: list[TensorType]
    ) -> Any:
        if not aten.has_library(target.namespace):
            raise NotImplementedError("it has no translation")
        args, kwargs = _arguments(node, values)
        _require_plain_scalars(node, values)
        if sees_strides(node) and not target.__name__.startswith("as_strided"):
            strides.require_contiguous(node.all_input_nodes[0])
        keywords = {key: value for key, value in kwargs.items() if key not in _PLACEMENT}
        schema = node.target._schema  # type: ignore[union-attr]  # its twin may lack a default
        positional = [each for each in schema.arguments if not each.kwarg_only]
        defaults = [keywords.pop(each.name, each.default_value) for each in positional[len(args) :]]
        mentioned = [*flat([*args, *kwargs.values()]), *pytree.tree_leaves(node.meta.get("val"))]
        is_complex = any(isinstance(x, aten.Complex) or tensors.is_complex(x) for x in mentioned)
        call = aten.AtenCall(
            expected,
            lambda: strides.memory_of(node.all_input_nodes[0], values),
            random=self._random,
            measurer=self.sizes.measurer,
        )
        library = f"{target.namespace}:" * (target.namespace != "aten")
        name = "complex:" * is_complex + library + target.__name__
        # Equal terms are one, but for loops. A way of a branch repeats those that came before it.
        key = name, tuple(flat([*args, *keywords.items()]))
        result, loops = self._looped.get(key, (None, [])) if self._forks else (None, [])
        if loops and set(self.effects).issuperset(loops):
            return result
        mark = self.sizes.mark()
        try:
            result = aten.translate(name, call, (*args, *defaults), keywords)
            if any(map(is_on_data, call.assumptions)) and not data_sizes.ignores_rank(node):
                raise NotImplementedError("it does something else at some sizes that data can give")
        except NotImplementedError:
            self.sizes.forget(mark)
            raise
        self.effects += call.checks
        if loops := [each for each in call.checks if isinstance(each, Term)]:
            self._looped[key] = result, loops
        self.assumptions += itertools.filterfalse(is_on_data, call.assumptions)
        return result

    def _verified(self, result: Any, value: Any) -> Any:
        """A translation that disagrees with PyTorch about a type is not trusted with the values."""
        if isinstance(value, list | tuple):
            if isinstance(result, list | tuple) and len(result) == len(value):
                return list(map(self._verified, result, value))
        elif value is None or result is aten.UNWANTED:
            return None
        elif tensors.is_complex(value):
            if isinstance(result, aten.Complex):
                return result.map(lambda part: self._as(part, tensors.part_type_of(value)))
        elif isinstance(result, Term):
            return self._as(result, tensors.type_of(value))
        raise NotImplementedError("this use of it has no translation")

    def _as(self, term: Term, expected: TensorType) -> Term:
        examples = [list(map(dims.example, each.shape)) for each in (term, expected)]
        if capacity.measured_in(*term.shape, *expected.shape):  # whose examples are made up
            examples = [[len(each)] for each in examples]
        if term.dtype is not expected.dtype or examples[0] != examples[1]:
            raise NotImplementedError("this use of it has no translation")
        # Capture may have a simpler spelling of a symbolic size, given what it assumes.
        for axis, (ours, theirs) in enumerate(zip(term.shape, expected.shape, strict=True)):
            self.assumptions += equal(ours, theirs)
            term = term if ours == theirs else term.narrow(axis, 0, theirs)
        return term


def _arguments(node: fx.Node, values: Values) -> tuple[Any, dict[str, Any]]:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    return args, dict(kwargs)


def _wrapped(node: fx.Node, values: Values) -> tuple[fx.GraphModule, Sequence[Any]] | None:
    """The body and operands of a block that changes nothing in inference."""
    if node.target is _HIGHER.wrap_with_set_grad_enabled:
        body, *operands = _arguments(node, values)[0][1:]
    elif node.target is _HIGHER.wrap_with_autocast and not node.args[2]:
        body, *operands = _arguments(node, values)[0][4:]
    else:
        return None
    return body, operands


def _is_object(value: Any) -> bool:
    return isinstance(value, Term) and value.dtype is DType.object


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _leaves(result: Any) -> list[Any]:
    return list(
        flat((x.real, x.imag) if isinstance(x, aten.Complex) else x for x in flat([result]))
    )


def _empty(value: torch.Tensor) -> Term | aten.Complex:
    dtype, shape = tensors.part_type_of(value)
    term = ops.full(shape, 0, dtype=dtype)
    return aten.Complex(term, term) if tensors.is_complex(value) else term


def _is_counted(node: fx.Node, values: Values) -> bool:
    """Whether it is a Python int or bool that the program computes from data."""
    held = values[node]
    if _is_tensor(node) or not isinstance(held, Term) or held.dtype is DType.object:
        return False
    return held.dtype is DType.int64 or not sizes.is_from_sizes(node.meta.get("val"))


def _require_plain_scalars(node: fx.Node, values: Values) -> None:
    """A number that is computed in the call is a term, so it stands only where a tensor can."""
    kinds = {each.name: each.type for each in node.target._schema.arguments}  # type: ignore[union-attr]
    for name, given in named_arguments(node).items():
        for each in flat([given]) if not isinstance(kinds[name], torch.TensorType) else ():
            value = each.meta.get("val") if isinstance(each, fx.Node) else None
            if isinstance(value, torch.SymFloat | torch.SymBool):
                raise NotImplementedError(f"its {name} is computed from a symbolic size")
            is_place = name in _TAKE_PLACES and str(node.target).startswith(_PLACED)
            if value is None or name in _TAKE_NUMBERS or is_place:
                continue
            if _is_counted(each, values):
                raise NotImplementedError(f"its {name} depends on data")


def _out_of_place(target: Any) -> Any:
    """The pure twin of an in-place operator, whose write capture has shown to be invisible."""
    name, _, overload = _OTHER_TWINS.get(target.__name__, target.__name__).partition(".")
    name = name.replace("__i", "__") if name.endswith("__") else name.removesuffix("_")
    pure = getattr(torch.ops.aten, name, None)
    twin = getattr(pure, overload, getattr(pure, "default", None) if overload == "Tensor" else None)

    def parameters(of: Any) -> list[str]:
        return [each.name for each in of._schema.arguments[1:]]

    if (
        target.namespace != "aten"
        or twin in (None, target)
        or parameters(twin) != parameters(target)
    ):
        raise NotImplementedError("it writes in place")
    return twin
