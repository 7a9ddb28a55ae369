"""The activity of a system, whose host and devices work at the same time."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from eggfuse.lower.activity import Launched, Placed
from eggfuse.lower.devices.accelerator import timeline
from eggfuse.lower.devices.accelerator.activity import Launches
from eggfuse.lower.devices.accelerator.hosted import Hosted
from eggfuse.lower.devices.accelerator.timeline import Action, Load, Span


class Event(NamedTuple):
    """A line of the host's program. Times are those of the kernel or the launch that it names."""

    action: str  # "run", "start" or "wait"
    unit: str
    work: str
    start: int
    end: int


class Concurrent(Launches):
    def __init__(self, target: Hosted, program: Sequence[Action]) -> None:
        super().__init__(target)
        self.program, self._bus_bytes = program, target.bus_bytes

    @property
    def cycles(self) -> int:
        """The simulated cycles of the last call in which at least one device was at work."""
        return self._times(simulated=True)[0] if self.has_run else 0

    @property
    def events(self) -> list[Event]:
        """With the last call's times, or before any call with predicted ones."""
        spans, _ = self._play(self.has_run)
        entries, events = self._entries(), []
        for action, step in self.program:
            entry = entries[step]
            unit = entry.device if isinstance(entry, Launched) else "host"
            events.append(Event(action, unit, entry.title, *map(round, spans[step])))
        return events

    def _entries(self) -> dict[int, Launched | Placed]:
        """Both lists are in the program's order."""
        lists = {"start": iter(self.layers), "run": iter(self.on_host)}
        return {step: next(lists[kind]) for kind, step in self.program if kind != "wait"}  # type: ignore[misc]

    def _play(self, simulated: bool) -> tuple[Mapping[int, Span], float]:
        loads = {
            step: Load(*each.takes(simulated)) if isinstance(each, Launched) else Load(each.cycles)
            for step, each in self._entries().items()
        }
        return timeline.play(self.program, loads, self.target.host.launch, self._bus_bytes)

    def _times(self, simulated: bool) -> tuple[int, int]:
        spans, total = self._play(simulated)
        launches = (spans[step] for kind, step in self.program if kind == "start")
        return round(timeline.covered(launches)), round(total)

    def __str__(self) -> str:
        kind = "simulated" if self.has_run else "predicted"
        total = self._times(self.has_run)[1]
        lines = [super().__str__(), "", f"The host's program: {total:,} {kind} cycles in all"]
        for action, unit, work, start, end in self.events:
            times = f"{'':12}    {end:12,}" if action == "wait" else f"{start:12,} to {end:12,}"
            lines.append(f"  {times}  {action} {unit}: {work}")
        return "\n".join(lines)
