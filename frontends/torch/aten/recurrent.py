"""Recurrent layers, as loops or unrolled. All steps' inputs are projected by one matrix product."""

import functools
from collections.abc import Callable, Sequence

from eggfuse.egraph import measuring, ops, regions
from eggfuse.egraph.operators.sources import iota
from eggfuse.egraph.term import Term
from eggfuse.frontends import assumptions
from eggfuse.frontends.torch.aten.table import AtenCall, InTraining, translates
from eggfuse.runtime import capacity
from eggfuse.runtime.program import Failure

_MOST_UNROLLED = 32  # steps of one layer in one direction

State = tuple[Term, ...]  # the hidden state comes first
Cell = Callable[[Term, Term, State], State]


def _gates(x: Term, count: int) -> list[Term]:
    width = x.shape[-1] // count
    return [x.narrow(-1, place * width, width) for place in range(count)]


def _lstm(fed: Term, recurred: Term, state: State) -> State:
    enter, forget, new, leave = _gates(recurred + fed, 4)
    memory = forget.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * memory.tanh(), memory


def _gru(fed: Term, recurred: Term, state: State) -> State:
    ours, theirs = _gates(fed, 3), _gates(recurred, 3)
    reset, keep = ((ours[gate] + theirs[gate]).sigmoid() for gate in (0, 1))
    new = (ours[2] + reset * theirs[2]).tanh()
    return ((state[0] - new) * keep + new,)


def _direction(
    call: AtenCall,
    cell: Cell,
    x: Term,
    state: State,
    weights: Sequence[Term],
    has_biases: bool,
    backwards: bool,
) -> tuple[Term, State]:
    biases = weights[2:4] if has_biases else (None, None)
    fed = ops.linear(x, weights[0], biases[0])

    def step(old: Sequence[Term], time: Term) -> regions.Body:
        recurred = ops.linear(old[0], weights[1], biases[1])
        hidden, *rest = cell(regions.row(fed, time), recurred, tuple(old))
        hidden = ops.linear(hidden, weights[-1]) if len(weights) % 2 else hidden
        return regions.Body([hidden, *rest, hidden])

    length = x.shape[0]
    if not isinstance(length, int) or length > _MOST_UNROLLED:
        looped = regions.scan(length, state, step, {fed, *weights}, backwards=backwards)
        call.checks += looped.effects
        return looped.results[-1], tuple(looped.results[:-1])
    times, outputs = iota(length=length), {}
    for time in range(length)[:: -1 if backwards else 1]:
        # The time is data, not a slice's attribute, so that all steps can share their kernels.
        *new, outputs[time] = step(state, times[time]).results
        state = tuple(new)
    return ops.stack([outputs[time] for time in sorted(outputs)]), state


def _recurrent(
    cell: Cell,
    call: AtenCall,
    x: Term,
    initial: Term | Sequence[Term],
    weights: Sequence[Term],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> State:
    if train and dropout > 0 and layers > 1:
        raise InTraining("The dropout between recurrent layers")
    x, ways = x.transpose(0, 1) if batch_first else x, 1 + bidirectional
    if capacity.measured_in(x.shape[0]):
        failure = Failure(RuntimeError, "Expected sequence length to be larger than 0 in RNN")
        call.checks += measuring.require(x.shape[0] - 1, failure)
    else:
        call.assumptions += assumptions.at_most(1, x.shape[0])
    each = len(weights) // (layers * ways)
    initial = [initial] if isinstance(initial, Term) else initial
    finals: list[State] = []
    for _ in range(layers):
        outputs = []
        for backwards in (False, True)[:ways]:
            place = len(finals)
            own, state = weights[place * each :][:each], tuple(part[place] for part in initial)
            output, state = _direction(call, cell, x, state, own, has_biases, backwards)
            outputs.append(output)
            finals.append(state)
        x = ops.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, *map(ops.stack, zip(*finals, strict=True))


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda fed, recurred, _: ((recurred + fed).tanh(),),
    "rnn_relu": lambda fed, recurred, _: ((recurred + fed).relu(),),
}
for _name, _cell in _CELLS.items():
    translates(f"{_name}.input")(functools.partial(_recurrent, _cell))
