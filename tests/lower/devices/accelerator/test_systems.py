"""Several devices beside one host: placement, overlap and the waits that make it safe."""

import base64
import functools
import itertools

import pytest
import torch
from torch import nn

import eggfuse
from eggfuse.extract.overlap import HOST, Job, schedule
from eggfuse.lower.devices.accelerator.timeline import Action, Load, play
from eggfuse.runtime.program import Home, Launch
from eggfuse.targets import hardware as hw
from eggfuse.testing import check_target
from support.accelerators import int8, interpreted, machine, quantised, replays, similarity
from support.models import Net


@functools.cache
def diana():
    return eggfuse.targets.get("diana")


@functools.cache
def twins(**options):
    small = machine("gemmini", small=True)
    return hw.System("twins", {"left": small, "right": small}, **options)


def requantised(x, w):
    return ((x.int() @ w.int()).float() * 0.003).round().clamp(-128, 127).to(torch.int8)


def towers(x, y, w):
    """Two chains of equal layers, and work for the host that depends on neither."""
    a, b = requantised(requantised(x, w), w), requantised(requantised(y, w), w)
    return torch.maximum(a, b), (x ^ y) * 3


def races(fast):
    """Pairs of steps that may be under way together, of which one writes what the other uses."""
    lowered = fast._runner.compiled.lowered
    program, starts = lowered.program, {}
    for at in program.arena_order:
        below = program.buffers[at].above
        starts[at] = max((starts[x] + program.buffers[x].type.bytes for x in below), default=0)

    def clash(a, b):
        if {program.buffers[x].home for x in (a, b)} != {Home.ARENA}:
            return a == b
        return all(
            starts[x] < starts[y] + program.buffers[y].type.bytes for x, y in [(a, b), (b, a)]
        )

    uses = {
        note.planned: step.buffers if isinstance(step, Launch) else (step.result, *step.operands)
        for step, note in zip(program.steps, lowered.notes, strict=True)
    }
    running, found = set(), []
    for kind, step in lowered.device.program:
        if kind == "wait":
            running.remove(step)
            continue
        for other in running:
            for writer, user in itertools.permutations((step, other)):
                found += [(writer, user) for x in uses[user] if clash(uses[writer][0], x)]
        running |= {step} if kind == "start" else set()
    return found + list(running)


def test_the_mix_beats_either_unit_alone():
    model = nn.Sequential(
        *(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(4)),
        *(nn.Flatten(), nn.Linear(64 * 4 * 4, 256)),
    ).eval()
    x, totals, results = torch.randn(1, 64, 16, 16), [], []
    for target in (*diana().devices.values(), diana()):
        torch.manual_seed(1)
        fast = quantised(model, x, target)
        results.append(fast(x))
        totals.append(fast.report.total_cycles)
    assert totals[2] < 0.9 * min(totals[:2])
    assert [layer.device for layer in fast.report.layers] == ["analog", "digital"]
    assert all(torch.equal(each, interpreted(fast, x)) for each in results)
    assert similarity(results[2], model(x)) > 0.995
    for layer in fast.report.layers:
        assert layer.predicted_cycles == pytest.approx(layer.cycles, rel=0.15)
    assert all(replays(diana(), trace) for trace in fast.traces(x))
    assert "start analog: conv 3x3" in fast.explain()


def test_dianas_descriptions_hold():
    check_target(diana(), examples=3)


def test_independent_work_overlaps_and_waits_for_what_it_needs():
    args = int8(96, 32), int8(96, 32), int8(32, 32)
    alone, fast = (
        eggfuse.optimize(towers, args, target=each)
        for each in (twins().devices["left"], twins(bus_bytes=64))
    )
    for each in (alone, fast):
        assert all(map(torch.equal, each(*args), towers(*args)))
    report, device = fast.report, fast.report.device
    assert sorted(layer.device for layer in report.layers) == ["left", "left", "right", "right"]
    assert report.cycles < 0.6 * alone.report.cycles
    assert report.total_cycles < 0.6 * report.cycles + report.host_cycles
    assert alone.report.total_cycles == alone.report.cycles + alone.report.host_cycles
    assert races(fast) == []
    assert report.total_cycles == max(event.end for event in device.events)
    first_wait = next(each for each in device.program if each.kind == "wait")
    device.program = [*(each for each in device.program if each != first_wait), first_wait]
    assert races(fast)

    trace = fast.traces(*args)[0]
    memory = base64.b64decode(trace["memory_before"])
    assert twins().simulate(trace["program"], memory, trace["device"]).cycles > 0
    with pytest.raises(hw.ProgramError, match="left or right"):
        twins().simulate(trace["program"], memory)


def test_two_real_machines_share_a_network():
    def body(m, x):
        x = m.stem(x)
        return m.a(x), m.b(x), m.c(x)

    branches = {name: nn.Conv2d(16, 16, 3) for name in "abc"}
    model = Net(body, stem=nn.Sequential(nn.Conv2d(16, 16, 3), nn.ReLU()), **branches)
    target = hw.System("both", [machine("gemmini", True), machine("vta", True)])
    x = torch.randn(1, 16, 8, 8)
    fast = quantised(model, x, target)
    assert torch.equal(fast(x)[0], interpreted(fast, x))
    assert {layer.device for layer in fast.report.layers} == {"gemmini", "vta"}
    assert races(fast) == [] and all(replays(target, each) for each in fast.traces(x))


def test_a_loop_keeps_its_place_among_the_launches():
    def model(x, y, w):
        carried = torch.tensor(0), requantised(x, w)
        _, chosen = torch.while_loop(lambda n, a: n < 3, lambda n, a: (n + 1, a * 3), carried)
        return requantised(chosen, w), requantised(y, w)

    args = int8(32, 32), int8(32, 32), int8(32, 32)
    fast = eggfuse.optimize(model, args, target=twins(bus_bytes=64), strict=True)
    x, y, w = args
    assert all(
        map(torch.equal, fast(*args), (requantised(requantised(x, w) * 27, w), requantised(y, w)))
    )
    assert len(fast.report.layers) == 3 and "inside a loop or a branch" in fast.explain()


def test_the_padding_that_a_device_needs_is_priced():
    """VTA moves only whole rows, so the host must pad for it."""

    def placed(**host):
        devices = [machine("gemmini", small=True), machine("vta")]
        target = hw.System("both", devices, host=hw.Host(**host))
        model = Net(lambda m, x: x @ m.w, w=int8(63, 64))
        (layer,) = eggfuse.optimize(model, (int8(64, 63),), target=target).report.layers
        return layer.device

    assert (placed(access=0.1, operation=0.1), placed(access=1, operation=40)) == ("vta", "gemmini")


def test_launches_share_the_memorys_bandwidth():
    program = [Action(kind, step) for kind in ("start", "wait") for step in (0, 1)]
    loads = {0: Load(100, 800), 1: Load(200, 800)}
    assert play(program, loads, 0, bus_bytes=12)[1] == 200
    assert play(program, loads, 0, bus_bytes=8)[1] == 250
    assert play(program, loads, 10, bus_bytes=None)[1] == 220


def test_the_longest_path_goes_first():
    jobs = [Job("a", 5, ()), Job("a", 1, ()), Job("b", 7, (1,)), Job(HOST, 1, (0, 2))]
    assert schedule(jobs) == ([1, 2, 0, 3], 9)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: hw.System("s", []), "at least one"),
        (lambda: hw.System("s", ["gemmini"]), "is no Accelerator"),
        (lambda: hw.System("s", [machine("vta")] * 2), "two devices named vta"),
        (lambda: hw.System("s", [machine("vta")], bus_bytes=0), "bus_bytes must be"),
        (lambda: eggfuse.targets.get("diana", units="analogue"), "Did you mean 'analog'"),
        (lambda: eggfuse.targets.get("diana", array_rows=100), "multiples of 64"),
    ],
)
def test_a_system_that_cannot_work_is_refused(make, complaint):
    with pytest.raises(eggfuse.Error, match=complaint):
        make()
