"""Picks a kernel for each tensor that the results need, and puts the kernels in order."""

from collections.abc import Callable, Mapping

from eggfuse.egraph.alternatives import KIND_OF_ROLE, ROW_MAJOR, Alternatives, Fused
from eggfuse.egraph.operators import sources
from eggfuse.egraph.term import in_order
from eggfuse.extract.candidates import Candidate, Candidates, Place
from eggfuse.extract.plan import CostModel, Plan, Step, Stored
from eggfuse.extract.problem import Node, Problem, Unsolvable
from eggfuse.extract.solver import solve
from eggfuse.runtime.errors import UnsupportedError

Solver = Callable[[Problem], Mapping[int, int]]


def extract(alternatives: Alternatives, costs: CostModel, solver: Solver = solve) -> Plan:
    graph, class_of = alternatives.graph, alternatives.class_of
    candidates = Candidates(alternatives, costs)
    offered: dict[Place, list[Candidate]] = {}

    def needs(place: Place) -> list[Place]:
        offered[place] = [] if candidates.is_given(place) else candidates.at(place)
        return [operand for each in offered[place] for operand in each.operands]

    roots = [(class_of[root], ROW_MAJOR) for root in graph.roots]
    places = in_order(roots, needs)
    numbers = {place: number for number, place in enumerate(places)}

    def nodes(place: Place) -> list[Node]:
        if candidates.is_given(place):
            return [Node(0.0, ())]
        return [Node(c.cost, tuple(numbers[x] for x in c.operands)) for c in offered[place]]

    try:
        choice = solver(Problem(list(map(nodes, places)), [numbers[root] for root in roots]))
    except Unsolvable as error:
        stuck = next((place for place in places if not nodes(place)), places[error.root])
        eclass = alternatives.classes[stuck[0]]
        raise UnsupportedError(
            f"The target has no kernel for {eclass.origin or eclass.term}"
        ) from None
    chosen = {
        places[n]: offered[places[n]][node] for n, node in choice.items() if offered[places[n]]
    }
    order = in_order(roots, lambda place: chosen[place].operands if place in chosen else ())
    steps = [_step(alternatives, place, chosen[place]) for place in order if place in chosen]
    stored = {
        t: _stored(alternatives, (class_of[t], ROW_MAJOR)) for t in (*graph.inputs, *graph.roots)
    }
    return Plan(graph, tuple(steps), stored)


def _stored(alternatives: Alternatives, place: Place) -> Stored:
    eclass = alternatives.classes[place[0]]
    inputs = [node.term for node in eclass.nodes if node.term.op is sources.input_]
    return Stored(
        eclass.constant or (inputs or [eclass.term])[0], place[1], eclass.constant is not None
    )


def _step(alternatives: Alternatives, place: Place, candidate: Candidate) -> Step:
    classes = alternatives.classes
    rules = []
    kinds: dict[int, Fused] = {}
    for number, node in candidate.members.items():
        role = node.term.op.role
        inner = [child for child in node.children if child in kinds]
        kinds[number] = max([KIND_OF_ROLE.get(role, Fused.VIEW), *map(kinds.__getitem__, inner)])
        rules += [node.rule, *(classes[child].inlines.get((kinds[child], role)) for child in inner)]
    rules += [classes[number].layouts[layout] for number, layout in (*candidate.operands, place)]
    computed = [number for number, node in candidate.members.items() if node.children]
    origins = [classes[number].origin for number in computed or [place[0]]]
    return Step(
        candidate.kernel,
        tuple(_stored(alternatives, operand) for operand in candidate.operands),
        _stored(alternatives, place),
        candidate.seconds,
        tuple(dict.fromkeys(filter(None, rules))),
        tuple(dict.fromkeys(filter(None, origins))),
    )
