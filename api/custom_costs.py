"""Prices custom operators as the rules that name them say."""

from collections.abc import Iterable
from typing import Any

from eggfuse.extract.plan import CostModel, Kernel
from eggfuse.rules.rule import Rule
from eggfuse.runtime.errors import RuleError


class _Priced:
    def __init__(self, target: CostModel, costs: dict[Any, Any]) -> None:
        self._target, self._costs = target, costs

    def price(self, kernel: Kernel) -> float:
        if not kernel.is_fallback:
            return self._target.price(kernel)
        use = kernel.body.attrs["call"].use
        if not isinstance(use, tuple) or use[0] not in self._costs:
            return self._target.price(kernel)
        from eggfuse.frontends.torch import custom

        cost = self._costs[use[0]]
        seconds = cost(*custom.arguments_of(kernel.body)) if callable(cost) else cost
        if not isinstance(seconds, int | float) or not seconds >= 0:
            raise RuleError(f"The cost of {use[0]} must be zero or more seconds, not {seconds!r}")
        return float(seconds)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


def with_custom_costs(target: CostModel, rules: Iterable[Rule]) -> CostModel:
    costs = {operator: cost for rule in rules for operator, cost in rule.costs.items()}
    return _Priced(target, costs) if costs else target
