"""Finds which memory FX nodes share and write, and whether a write could be observed."""

import math
from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

aten = torch.ops.aten

# Their schemas do not say that they update their running statistics when this argument is set.
_TRAINS_IF = {
    aten.batch_norm.default: "training",
    aten.native_batch_norm.default: "training",
    aten.instance_norm.default: "use_input_stats",
}


def storages(node: fx.Node) -> set[StorageWeakRef]:
    """The memory that a node's results live in. Views share their base's."""
    return {
        StorageWeakRef(value.untyped_storage())
        for value in pytree.tree_leaves(node.meta.get("val"))
        if isinstance(value, torch.Tensor) and value.layout is torch.strided
    }


def named_arguments(node: fx.Node) -> dict[str, Any]:
    names = [each.name for each in node.target._schema.arguments]  # type: ignore[union-attr]
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}


def written_by(node: fx.Node) -> list[Any]:
    """The arguments that a node writes to."""
    if node.target in _TRAINS_IF:
        given = named_arguments(node)
        statistics = given["running_mean"], given["running_var"]
        return list(filter(None, statistics)) if given[_TRAINS_IF[node.target]] else []
    schema = getattr(node.target, "_schema", None)
    if schema is None or not schema.is_mutable:
        return []
    given = named_arguments(node)
    return [
        given.get(each.name)
        for each in schema.arguments
        if each.alias_info and each.alias_info.is_write
    ]


def gathers_statistics(node: fx.Node) -> bool:
    return node.target in _TRAINS_IF and bool(written_by(node))


def sees_strides(node: fx.Node) -> bool:
    """Whether the result depends on how the first argument lies in memory."""
    name = node.target._opname if isinstance(node.target, torch._ops.OpOverload) else ""
    return name.startswith("as_strided") or name.rstrip("_") in ("resize", "resize_as", "set")


def reads_from_the_start(node: fx.Node) -> bool:
    """Whether it counts places from the start of its argument's storage."""
    return sees_strides(node) and named_arguments(node).get("storage_offset") is not None


def overwritten(module: fx.GraphModule) -> dict[fx.Node, fx.Node]:
    """The last write to each placeholder that is only ever written as itself, never as a view."""
    placeholders = module.graph.find_nodes(op="placeholder")
    owners = Counter(each for node in placeholders for each in storages(node))
    latest = {node: node for node in placeholders if all(owners[x] == 1 for x in storages(node))}
    by_storage = {each: node for node in latest for each in storages(node)}
    for node in module.graph.nodes:
        for first in pytree.tree_leaves(written_by(node)) if not _changes_nothing(node) else ():
            for owner in filter(None, map(by_storage.get, storages(first) if first else ())):
                is_whole = latest.get(owner) is first and written_by(node) == [node.args[0]]
                is_value = torch.Tag.inplace_view not in node.target.tags
                if is_whole and is_value and storages(node) == storages(first):
                    latest[owner] = node
                else:
                    latest.pop(owner, None)
    return {owner: node for owner, node in latest.items() if node is not owner}


def has_visible_write(module: fx.GraphModule, followed: Collection[fx.Node] = ()) -> bool:
    """Whether a write reaches anything but its result's readers and a `followed` placeholder."""
    if any(has_visible_write(x) for x in module.children() if isinstance(x, fx.GraphModule)):
        return True
    position = {node: place for place, node in enumerate(module.graph.nodes)}
    exposed = {each for node in position if sees_strides(node) for each in storages(node.args[0])}
    needed_until: dict[StorageWeakRef, float] = dict.fromkeys(exposed, math.inf)
    for node, place in position.items():
        written = written_by(node)
        if written and not _changes_nothing(node):
            first = node.args[0] if node.args else None
            if written != [first] or not isinstance(first, fx.Node):
                return True
            if any(needed_until.get(storage, 0) > place for storage in storages(first)):
                return True
        last = max((position[user] for user in node.users), default=place)
        for storage in storages(node):
            until = math.inf if node.op == "placeholder" and node not in followed else last
            needed_until[storage] = max(needed_until.get(storage, 0), until)
    return False


def _changes_nothing(node: fx.Node) -> bool:
    idle_dropout = node.target is aten.dropout_.default and not node.args[2]
    return idle_dropout or node.target is aten.detach_.default
