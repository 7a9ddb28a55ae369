"""Imports an exported program: its Graph, and how the model's arguments and results map onto it."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, SymIntArgument
from torch.utils import _pytree as pytree

from eggfuse.egraph import aliases, assumptions, limits, ops, sizes, tensors
from eggfuse.egraph.assumptions import Assumption
from eggfuse.egraph.aten import Complex
from eggfuse.egraph.capture import without_visible_writes
from eggfuse.egraph.graph import Graph, Update
from eggfuse.egraph.importer import Importer
from eggfuse.egraph.operators import sources
from eggfuse.egraph.term import Term
from eggfuse.egraph.writes import sees_strides, storages, written_by
from eggfuse.runtime import dims
from eggfuse.runtime.errors import UnsupportedError
from eggfuse.runtime.saved.records import View
from eggfuse.runtime.types import DType, TensorType

_WRITES = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.PARAMETER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
)


class Fixed(NamedTuple):
    """An argument or result that is no tensor, and was compiled in."""

    value: Any


class Result(NamedTuple):
    """One of the graph's inputs or outputs (counted in that order), seen through some views."""

    source: int
    views: tuple[Callable[[Any], Any], ...] = ()
    strided: View | None = None  # what they come to, if strides can say it


@dataclass(frozen=True)
class Imported:
    """The graph's inputs are the tensors among `arguments`, followed by `state`."""

    graph: Graph
    weights: dict[Term, torch.Tensor]
    state: tuple[torch.Tensor, ...]  # buffers that the model writes
    arguments: tuple[Term | dims.Expr | Fixed, ...]
    argument_structure: pytree.TreeSpec
    results: tuple[Result | Fixed, ...]
    result_structure: pytree.TreeSpec
    ranges: Mapping[str, tuple[float, float]] = field(
        default_factory=dict
    )  # of sizes, as asked for
    assumptions: tuple[Assumption, ...] = ()
    strides: Mapping[Term, dims.Shape] = field(default_factory=dict)  # if the model can see them


def import_program(program: ExportedProgram, shared: Collection[int] = ()) -> Imported:
    """The tensors at the addresses in `shared` are state, even if the model only reads them."""
    limits.check_graph(program.graph_module)
    assumed, ranges = assumptions.of_program(program), _ranges(program)
    strided = any(map(sees_strides, program.graph.nodes))
    program, changes = without_visible_writes(program)
    signature = program.graph_signature
    returned = list(zip(program.graph.output_node().args[0], signature.output_specs, strict=True))
    changes |= {spec.target: node for node, spec in returned if spec.kind in _WRITES}
    written = set(changes)
    owned = {**program.state_dict, **program.constants}
    written |= {name for name, x in owned.items() if shared and x.data_ptr() in shared}
    placeholders = program.graph.find_nodes(op="placeholder")
    given: dict[fx.Node, Any] = {}
    named: dict[str | None, fx.Node] = {}
    arguments: list[Term | dims.Expr | Fixed] = []
    weights: dict[Term, torch.Tensor] = {}
    state: dict[Term, torch.Tensor] = {}
    for node, spec in zip(placeholders, signature.input_specs, strict=True):
        name = spec.target or node.name
        named[name] = node
        if isinstance(spec.arg, ConstantArgument):
            given[node] = spec.arg.value
            arguments.append(Fixed(spec.arg.value))
        elif isinstance(spec.arg, SymIntArgument):
            given[node] = size = sizes.dim_of(node.meta["val"])
            arguments.append(Fixed(size) if isinstance(size, int) else size)
        elif spec.kind is InputKind.USER_INPUT:
            given[node] = _source(node.meta.get("val"), name, per_call=True)
            arguments.append(given[node])
        elif spec.kind is InputKind.TOKEN:
            raise UnsupportedError("The model calls an operator with ordered side effects")
        elif tensors.is_complex(owned[name]) and name not in written:
            pairs = torch.view_as_real(owned[name].detach().resolve_conj())
            weights[term := _source(pairs, name, per_call=False)] = pairs
            given[node] = Complex.of_pairs(term)
        else:
            given[node] = _source(node.meta.get("val"), name, per_call=name in written)
            (state if name in written else weights)[given[node]] = owned[name]

    importer = Importer()
    values = importer.read(program.graph_module, list(given.values()))
    inputs = (*(each for each in arguments if isinstance(each, Term)), *state)
    writes = {named[name]: node for name, node in changes.items()}
    updates = [
        Update(given[target], ops.to(values[node], given[target].dtype).expand(given[target].shape))
        for target, node in writes.items()
    ]
    # A written argument, returned, is the argument itself.
    callers = {
        node: inputs.index(term)
        for node, term in given.items()
        if isinstance(term, Term) and term in arguments
    }
    callers.update(
        {
            node: callers[target]
            for target, node in writes.items()
            if target in callers and node not in callers
        }
    )
    outputs, results = _results(
        [node for node, spec in returned if spec.kind not in _WRITES], values, callers, len(inputs)
    )
    graph = Graph(
        inputs, outputs, tuple(dict.fromkeys(importer.effects)), tuple(updates), importer.origins
    )
    assumed += [*assumptions.of_program(program), *importer.assumptions]
    if ranges:
        assumed += assumptions.of_terms(graph.terms)
    call = program.call_spec
    return Imported(
        graph,
        weights | importer.constants,
        tuple(state.values()),
        tuple(arguments),
        call.in_spec,
        results,
        call.out_spec,
        ranges,
        tuple({each.text: each for each in assumed}.values()),
        {
            given[node]: tuple(map(sizes.dim_of, node.meta["val"].stride()))
            for node in callers
            if strided and node.op == "placeholder"
        },
    )


def _ranges(program: ExportedProgram) -> dict[str, tuple[float, float]]:
    return {
        size.name: (float(bounds.lower), float(bounds.upper))
        for size, bounds in program.range_constraints.items()
        if size.is_Symbol
    }


def _source(value: Any, name: str, per_call: bool) -> Term:
    dtype, shape = tensors.type_of(value)
    if dtype is DType.object:
        what = (
            f"{value.dtype} {value.layout} on {value.device}"
            if isinstance(value, torch.Tensor)
            else type(value).__name__
        )
        raise UnsupportedError(
            f"{name} is {what}; only dense CPU tensors of real or bool types can be compiled"
        )
    limits.check_tensor(TensorType(dtype, shape))
    return (sources.input_ if per_call else sources.weight)(name=name, dtype=dtype, shape=shape)


def _results(
    returned: list[Any], values: dict[fx.Node, Any], callers: dict[fx.Node, int], first: int
) -> tuple[tuple[Term, ...], tuple[Result | Fixed, ...]]:
    """Results that share memory in eager, with an argument or with each other, do so here too."""
    chains = {node: _views_under(node, callers) for node in returned if isinstance(node, fx.Node)}
    sharing = Counter(chain[-1] for chain in chains.values())
    outputs: dict[fx.Node, Term] = {}
    results: list[Result | Fixed] = []
    for node in returned:
        value = values[node] if isinstance(node, fx.Node) else node
        if not isinstance(value, Term | Complex | dims.Expr):
            results.append(Fixed(value))
            continue
        *views, base = chains[node]
        if base not in callers and sharing[base] == 1:
            views, base = [], node
        replay = tuple(map(_replay, reversed(views)))
        is_view = views or isinstance(value, Complex)
        strided = aliases.view_of(base.meta.get("val"), node.meta.get("val")) if is_view else None
        if base in callers:
            results.append(Result(callers[base], replay, strided))
            continue
        term, restore = _as_stored(base, values[base])
        outputs.setdefault(base, term)
        results.append(Result(first + list(outputs).index(base), restore + replay, strided))
    return tuple(outputs.values()), tuple(results)


def _as_stored(node: fx.Node, value: Any) -> tuple[Term, tuple[Callable[[Any], Any], ...]]:
    """A program's outputs are real tensors. Gives one, and the way back from it to the value."""
    if isinstance(value, Complex):
        return value.pairs(), (tensors.complex_of,)
    example = node.meta.get("val")
    is_scalar = isinstance(example, int | torch.SymInt | torch.SymFloat | torch.SymBool)
    term = value if isinstance(value, Term) else ops.to(value, DType.int64)
    return term, (torch.Tensor.item,) if is_scalar and term.dtype is not DType.object else ()


def _views_under(node: fx.Node, callers: dict[fx.Node, int]) -> list[fx.Node]:
    """The node, what it is a view of, and so on down to a tensor that owns its memory."""
    chain = [node]
    while node not in callers and len(node.all_input_nodes) == 1 and not written_by(node):
        (node,) = node.all_input_nodes
        if chain[-1].args[0] is not node or not storages(chain[-1]) & storages(node):
            break
        chain.append(node)
    if chain[-1] not in callers:  # our own tensors are contiguous, whatever eager's are
        chain = chain[: next((at + 1 for at, x in enumerate(chain) if sees_strides(x)), None)]
    while not isinstance(chain[-1].meta.get("val"), torch.Tensor) and len(chain) > 1:
        chain.pop()
    return chain


def _replay(node: fx.Node) -> Callable[[Any], Any]:
    target: Any = node.target
    args, kwargs = node.args[1:], dict(node.kwargs)
    if target is torch.ops.aten.view.default:  # the caller's strides may not allow a view
        target = torch.ops.aten.reshape.default
    return lambda base: target(base, *args, **kwargs)
