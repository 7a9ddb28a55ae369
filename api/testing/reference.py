"""Runs a PyTorch callable with each operator in float64, to learn how much it may round."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

_CONTRACTIONS = ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "convolution")
_SUMS = (*_CONTRACTIONS, "sum", "mean", "cumsum", "avg_pool2d", "_adaptive_avg_pool2d")
_TIES = ("max", "min", "clamp", "relu", "hardtanh")  # either of two equal zeros may come out
_ULPS_OF_A_SUM = 4
_ULPS_OF_A_RESULT = 2
_HUGE = 1e15


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [each for each in pytree.tree_leaves(tree) if isinstance(each, torch.Tensor)]


class Reference(TorchDispatchMode):
    """With a `noise` generator, every inexact result is moved by what its rounding could be."""

    def __init__(self, noise: torch.Generator | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._noise = noise
        self.indexes = False  # some integer was used as a position or a size
        self.keeps_signs = True  # the signs of its zeros are determined
        self.unspecified = False  # a contraction met a value that regrouping could change

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, operands = func.overloadpacket.__name__, tensors_in((args, kwargs))
        floats = [each for each in operands if each.is_floating_point()]
        self._note(func, name, operands, floats)
        result = func(*args, **kwargs)
        made = [each for each in tensors_in(result) if each.is_floating_point()]
        plain = func.is_view or func._schema.is_mutable or name == "_to_copy"
        if plain or not floats or not made or torch.Tag.nondeterministic_seeded in func.tags:
            return result

        def computed(view: Callable[[torch.Tensor], torch.Tensor]) -> list[torch.Tensor]:
            wide_args, wide_kwargs = pytree.tree_map_only(
                torch.Tensor, lambda x: view(x) if x.is_floating_point() else x, (args, kwargs)
            )
            return [x for x in tensors_in(func(*wide_args, **wide_kwargs)) if x.is_floating_point()]

        try:
            wide = computed(torch.Tensor.double)
            sizes = computed(lambda x: x.double().abs()) if self._noise and name in _SUMS else None
        except (RuntimeError, NotImplementedError):  # it has no float64 kernel
            return result
        for place, (own, exact) in enumerate(zip(made, wide, strict=True)):
            if self._noise:
                exact = self._moved(func, own.dtype, exact, sizes[place] if sizes else None)
            own.copy_(exact)
        return result

    def _note(
        self, func: Any, name: str, operands: list[torch.Tensor], floats: list[torch.Tensor]
    ) -> None:
        moves = func.is_view or name in ("_to_copy", "clone", "_unsafe_view", "cat", "copy_")
        pointwise = moves or torch.Tag.pointwise in func.tags
        if operands and (not pointwise or any(tie in name for tie in _TIES)):
            self.keeps_signs = False
        if not pointwise and name not in (
            *_SUMS,
            "amax",
            "amin",
            "sort",
            "argmax",
            "argmin",
            "floor_divide",
        ):
            self.indexes |= any(
                not x.is_floating_point() and x.dtype != torch.bool for x in operands
            )
        if name in _CONTRACTIONS or "attention" in name or "transformer" in name:
            self.unspecified |= not all(bool((x.abs() < _HUGE).all()) for x in floats[:3])

    def _moved(
        self,
        func: Any,
        dtype: torch.dtype,
        exact: torch.Tensor,
        sizes: torch.Tensor | None,
    ) -> torch.Tensor:
        if sizes is not None:
            reach = _ULPS_OF_A_SUM * sizes.abs()
        else:
            # What a narrower type holds exactly was selected or copied, not rounded.
            narrow = torch.float32 if dtype is torch.float64 else dtype
            inexact = exact.to(narrow) != exact
            reach = exact.abs()
            if torch.Tag.pointwise not in func.tags and reach.numel():  # it may hold sums
                reach = reach + reach.nan_to_num(0, 0, 0).mean()
            reach = _ULPS_OF_A_RESULT * reach * inexact
        signs = torch.randint(2, exact.shape, generator=self._noise) * 2 - 1
        moved = exact + signs * torch.finfo(dtype).eps * reach
        return torch.where((reach > 0) & reach.isfinite(), moved, exact)
