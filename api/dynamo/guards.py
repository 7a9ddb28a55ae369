"""Guards that Dynamo leaves out, for any backend, and without which a changed model goes unseen."""

import functools

import torch
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource, ImportSource, TypeSource

_GLOBAL_HOOKS = ("_global_forward_hooks", "_global_forward_pre_hooks")


def add_missing_guards() -> None:
    """On a first hook, a global hook, and a class's `forward`. Call it while Dynamo compiles."""
    if (context := torch._guards.TracingContext.try_get()) is None:
        return
    guards = context.guards_context.dynamo_guards
    skipped = GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT
    tables = [each.originating_source for each in guards if each.create_fn is skipped]
    for table in tables:
        assert isinstance(table, AttrSource)
        guards.add(table.make_guard(GuardBuilder.SEQUENCE_LENGTH))
        guards.add(AttrSource(TypeSource(table.base), "forward").make_guard(GuardBuilder.ID_MATCH))
    for name in _GLOBAL_HOOKS:
        path = ("nn", "modules", "module", name)
        table = functools.reduce(AttrSource, path, ImportSource("torch"))  # type: ignore[arg-type]
        guards.add(table.make_guard(GuardBuilder.SEQUENCE_LENGTH))
