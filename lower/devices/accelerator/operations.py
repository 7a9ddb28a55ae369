"""All of a machine's tile operations, with the commands that open and close a launch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from eggfuse.lower.devices.accelerator.errors import demand
from eggfuse.lower.devices.accelerator.isa import Commands
from eggfuse.lower.devices.accelerator.tiles import Add, Bias, Finish, Product


@dataclass(frozen=True, eq=False)
class Operations:
    product: Product
    finishes: Sequence[Finish]
    _: KW_ONLY
    bias: Bias | None = None
    add: Add | None = None
    opening: Sequence[Commands] = ()
    closing: Sequence[Commands] = ()
    latency: int = 0  # an estimate of the cycles that a launch spends filling its pipelines

    def __post_init__(self) -> None:
        demand(self.finishes, "A machine needs a Finish, to store its results")
        for name, count in Counter(each.name for each in self.finishes).items():
            demand(count == 1, f"Two finishes are named {name}")
        result = self.product.result
        for each in self.finishes:
            demand(
                result.half > self.spare_rows(each),
                f"A tile is larger than its memory: {each.name} overflows {result.memory.name}",
            )

    @property
    def can_add(self) -> bool:
        """Without an Add, a square integer array adds by multiplying by the identity."""
        tile = self.product
        return bool(self.add) or (tile.depth == tile.width and not tile.sum_dtype.is_float)

    def spare_rows(self, finish: Finish) -> int:
        """Bias and finish run one after the other, so they share theirs."""
        return max(finish.spare_rows, self.bias.spare_rows if self.bias else 0)
