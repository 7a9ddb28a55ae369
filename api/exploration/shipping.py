"""Pickles graphs, rules and descriptions of machines, for workers that may be far away."""

import functools
import hashlib
import importlib
import io
import pickle
import sys
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle

from eggfuse.egraph.graph import Graph
from eggfuse.egraph.operators.declare import OPERATORS
from eggfuse.egraph.term import Operator, Term, pattern
from eggfuse.lower.devices.accelerator.isa import Instruction, Memory, Registers, Unit
from eggfuse.rules import BUILTIN
from eggfuse.rules.rule import Rule
from eggfuse.runtime.dims import Expr

# These go by identity. A copy would not be the one that a function in their module refers to.
_PARTS = (Instruction, Memory, Registers, Unit)


class Shipper:
    def __init__(self) -> None:
        self._references: dict[int, tuple[Any, ...]] = {}
        self._sources: dict[str, bytes] = {}
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in ("__main__", "__mp_main__", "torch", "numpy", "sympy"):
                continue
            kinds = (*_PARTS, Operator, Rule) if name.startswith("eggfuse.") else _PARTS
            for attribute, value in list(getattr(module, "__dict__", {}).items()):
                if issubclass(type(value), kinds):
                    self._references.setdefault(id(value), (_global, (name, attribute)))
        self._references |= {id(rule): (_built_in, (at,)) for at, rule in enumerate(BUILTIN)}
        self._references |= {id(op): (_operator, (name,)) for name, op in OPERATORS.items()}

    def pack(self, value: object, graph: Graph | None = None) -> tuple[bytes, str]:
        """The bytes, and a digest of the source files of the functions that they mention."""
        references, modules = self._references, set[str]()

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def reducer_override(self, item: Any) -> Any:
                if isinstance(item, type | FunctionType):
                    modules.add(item.__module__)
                return references.get(id(item)) or _reduced(item) or super().reducer_override(item)

        # Terms go operands first, so that no depth of graph overflows the stack.
        terms, file = graph.terms if graph else [], io.BytesIO()
        Pickler(file).dump((terms, value))
        sources = map(self._source, sorted(filter(None, modules)))
        return file.getvalue(), hashlib.sha256(b"".join(sources)).hexdigest()

    def _source(self, module: str) -> bytes:
        """What `__main__` defines is in the pickle itself."""
        if module not in self._sources:
            path = getattr(sys.modules.get(module), "__file__", None) or ""
            is_source = module != "__main__" and path.endswith(".py") and Path(path).is_file()
            self._sources[module] = Path(path).read_bytes() if is_source else b""
        return self._sources[module]


def unpack(data: bytes) -> Any:
    return pickle.loads(data)[1]


def _reduced(item: Any) -> tuple[Any, ...] | None:
    if type(item) is Term:
        return pattern if item.is_pattern else _term, (item.op, item.operands, dict(item.attrs))
    if type(item) is Expr:  # which remembers its hash, and another process computes another
        return Expr, (item.terms,)
    if type(item).__name__ == "LeafSpec":  # which warns if it is made by its class
        return _leaf, ()
    if type(item).__module__ == "torch._ops":
        return _torch_operator, (str(item),)
    return None


def _term(op: Operator, operands: tuple[Term, ...], attributes: dict[str, Any]) -> Term:
    return op(*operands, **attributes)


def _global(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _built_in(place: int) -> Rule:
    return BUILTIN[place]


def _operator(name: str) -> Operator:
    return OPERATORS[name]


def _leaf() -> Any:
    return _global("torch.utils._pytree", "treespec_leaf")()


def _torch_operator(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), _global("torch", "ops"))
