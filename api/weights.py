"""Prepares a program's weights, and notices when the tensors that they came from change."""

import gc
import operator
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from eggfuse.egraph import tensors
from eggfuse.egraph.term import Term, subterms
from eggfuse.lower.target import prepare
from eggfuse.runtime.executable import Executable

_VERSION = operator.attrgetter("_version")


class Weights:
    def __init__(
        self, values: Mapping[Term, torch.Tensor], recipes: Sequence[Term], baked: bool = False
    ) -> None:
        """If they are `baked`, as by quantising, any change to them needs another compile."""
        self._baked = baked
        used = set(values if baked else subterms(recipes))
        self._values = _with_their_owners(
            {term: value for term, value in values.items() if term in used}
        )
        self._recipes = recipes
        self._tensors = list(self._values.values())
        # Unread tensors count too: training a batch norm shows only in its count of batches.
        watched = {**values, **self._values}.values()
        self._counted = [tensor for tensor in watched if not tensor.is_inference()]
        self._stamp: list[int] = []

    @property
    def tensors(self) -> list[torch.Tensor]:
        return self._tensors

    @property
    def stamp(self) -> Sequence[int]:
        """It differs after a prepare if any weight has moved."""
        return self._stamp

    def changed(self) -> bool:
        return self._stamp != self._read_stamp()

    def expire(self) -> None:
        self._stamp = []

    def keep_their_types(self) -> bool:
        if self._baked:
            return False
        return all(tensors.type_of(value) == term.type for term, value in self._values.items())

    def prepare(self, executable: Executable) -> None:
        stamp = self._read_stamp()
        arrays = {term: tensors.to_array(value) for term, value in self._values.items()}
        prepare(executable, self._recipes, arrays)
        # While the arrays live, no new `.data` can be given an address that is in the stamp.
        self._stamp, self._arrays = stamp, arrays

    def _read_stamp(self) -> list[int]:
        return [*map(_VERSION, self._counted), *map(torch.Tensor.data_ptr, self._tensors)]


def _with_their_owners(values: dict[Term, torch.Tensor]) -> dict[Term, torch.Tensor]:
    """Export keeps only the `.data` of a parameter that a function closes over, and that has a
    version counter of its own. Such a parameter is found again by its memory.
    """

    def memory(tensor: torch.Tensor) -> object:
        return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()

    if not any("lifted_tensor" in term.attrs["name"] for term in values):
        return values
    alive = [each for each in gc.get_objects() if type(each) is nn.Parameter]
    owners = {memory(each): each for each in alive if tensors.type_of(each) != tensors.OBJECT}
    return {
        term: value if isinstance(value, nn.Parameter) else owners.get(memory(value), value)
        for term, value in values.items()
    }
