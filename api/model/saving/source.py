"""What saving asks of an optimized model."""

from typing import Any, Protocol

from eggfuse.model.arguments import Call
from eggfuse.model.runner import Runner
from eggfuse.options import Options


class Source(Protocol):
    """The names are private since every public one of an `Optimized` could hide its model's."""

    _options: Options

    @property
    def _runner(self) -> Runner: ...

    @property
    def _recaptures(self) -> bool: ...

    def _covering(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Runner: ...

    def _seen(self) -> list[Runner]: ...

    def _examples(self) -> Call: ...

    def _alone(self) -> "Source": ...

    def _with(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options
    ) -> "Source": ...
