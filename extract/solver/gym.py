"""Solve e-graphs in the JSON format of extraction-gym."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from eggfuse.extract.solver.problem import ExtractionError, Node, Problem, Unsolvable
from eggfuse.extract.solver.search import solve


@dataclass(frozen=True)
class Parsed:
    """A problem, with the file's names for its classes and for each class's nodes."""

    problem: Problem
    class_ids: list[str]
    node_ids: list[list[str]]


def solve_json(graph: Mapping[str, Any]) -> dict[str, str]:
    """Map each class that the roots need to its chosen node, given a parsed extraction-gym file.

    `graph` has `root_eclasses`, and `nodes`, a map from a node's id to its `eclass`, `cost` and
    `children`. A child is a node's id and stands for that node's class.
    """
    parsed = parse(graph)
    try:
        choice = solve(parsed.problem)
    except Unsolvable as error:
        raise Unsolvable(parsed.class_ids[int(error.root)]) from None
    return {parsed.class_ids[c]: parsed.node_ids[c][index] for c, index in choice.items()}


def parse(graph: Mapping[str, Any]) -> Parsed:
    """Check an extraction-gym file and number its classes."""
    nodes = _field(graph, "nodes", "The e-graph", Mapping, "an object")
    roots = _field(graph, "root_eclasses", "The e-graph", list | tuple, "a list")
    members: dict[str, list[str]] = {}
    for name, node in nodes.items():
        eclass = _field(node, "eclass", f"Node {name!r}", str | int, "a class id")
        members.setdefault(eclass, []).append(name)
    numbers = {eclass: number for number, eclass in enumerate(members)}
    owners = {name: numbers[node["eclass"]] for name, node in nodes.items()}

    def convert(name: str) -> Node:
        owner = f"Node {name!r}"
        cost = _field(nodes[name], "cost", owner, int | float, "a number")
        if not cost >= 0:
            raise ExtractionError(f"{owner} costs {cost}; a cost must be zero or more.")
        children = _field(nodes[name], "children", owner, list | tuple, "a list")
        return Node(
            cost, tuple(_find(owners, child, f"{owner} reads", "node") for child in children)
        )

    classes = [[convert(name) for name in names] for names in members.values()]
    wanted = [_find(numbers, root, "'root_eclasses' names", "class") for root in roots]
    return Parsed(Problem(classes, wanted), list(members), list(members.values()))


def _field(record: object, key: str, owner: str, kind: Any, description: str) -> Any:
    if not isinstance(record, Mapping):
        raise ExtractionError(f"{owner} must be a JSON object, not {type(record).__name__}.")
    if key not in record:
        raise ExtractionError(f"{owner} has no {key!r}.")
    value = record[key]
    if not isinstance(value, kind) or isinstance(value, bool):
        raise ExtractionError(
            f"{owner} needs {description} as {key!r}, not {type(value).__name__}."
        )
    return value


def _find(numbers: Mapping[Any, int], name: object, context: str, what: str) -> int:
    if not isinstance(name, str | int) or name not in numbers:
        raise ExtractionError(f"{context} {name!r}, which is not the id of any {what}.")
    return numbers[name]
