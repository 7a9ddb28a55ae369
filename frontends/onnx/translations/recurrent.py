"""ONNX's recurrent layers. All steps' inputs are projected by one matrix product."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from eggfuse.egraph import ops, regions
from eggfuse.egraph.term import Term
from eggfuse.frontends.onnx.table import OnnxCall, choice, translates
from eggfuse.frontends.onnx.translations.activations import Activation, activation
from eggfuse.frontends.onnx.translations.control import stepped

Linear = Callable[[Term, Term, Term | None], Term]
# Gives the product for the weights that are this operand of the node, in this direction.
Products = Callable[[int, int], Linear]


class _Layer(NamedTuple):
    """One direction's recurrent weights and settings."""

    linear: Linear
    weights: Term
    bias: Term | None
    peepholes: Term | None
    activations: Sequence[Activation]
    clipped: Activation  # for what an activation of the gates is given
    is_variant: bool  # coupled gates in an LSTM, or a GRU that resets after its product


def _gates(x: Term, count: int) -> list[Term]:
    width = x.shape[-1] // count
    return [x.narrow(-1, place * width, width) for place in range(count)]


def _rnn(layer: _Layer, fed: Term, hidden: Term) -> list[Term]:
    total = layer.linear(hidden, layer.weights, layer.bias) + fed
    return [layer.activations[0](layer.clipped(total))]


def _gru(layer: _Layer, fed: Term, hidden: Term) -> list[Term]:
    (gate, squash), ours = layer.activations, _gates(fed, 3)
    theirs = _gates(layer.linear(hidden, layer.weights, layer.bias), 3)
    keep, reset = (gate(layer.clipped(ours[at] + theirs[at])) for at in (0, 1))
    if layer.is_variant:
        recurred = reset * theirs[2]
    else:
        first = 2 * hidden.shape[-1]
        recurred = layer.linear(
            reset * hidden, layer.weights[first:], layer.bias and layer.bias[first:]
        )
    new = squash(layer.clipped(ours[2] + recurred))
    return [(1 - keep) * new + keep * hidden]


def _lstm(layer: _Layer, fed: Term, hidden: Term, memory: Term) -> list[Term]:
    gate, squash, finish = layer.activations
    *totals, new = _gates(layer.linear(hidden, layer.weights, layer.bias) + fed, 4)

    def opened(place: int, seen: Term) -> Term:
        peep = layer.peepholes and _gates(layer.peepholes, 3)[place] * seen
        return gate(layer.clipped(totals[place] + peep if peep else totals[place]))

    enter = opened(0, memory)
    forget = 1 - enter if layer.is_variant else opened(2, memory)
    memory = forget * memory + enter * squash(layer.clipped(new))
    return [opened(1, memory) * finish(memory), memory]


def _direction(
    call: OnnxCall, cell: Any, fed: Term, initial: list[Term], lengths: Term | None, backwards: bool
) -> list[Term]:
    def step(state: list[Term], time: Term) -> list[Term]:
        new = cell(regions.row(fed, time), *state)
        if lengths is None:
            return [*new, new[0]]
        is_live = (time < lengths).unsqueeze(-1)
        kept = [ops.where(is_live, *pair) for pair in zip(new, state, strict=True)]
        return [*kept, new[0].where(is_live, 0)]

    *finals, outputs = stepped(call, fed.shape[0], initial, step, backwards)
    return [outputs, *finals]


def _recurrent(
    cell: Callable[..., list[Term]],
    usual: Sequence[str],
    products: Products,
    call: OnnxCall,
    x: Term,
    w: Term,
    r: Term,
    bias: Term | None = None,
    lengths: Term | None = None,
    hidden: Term | None = None,
    memory: Term | None = None,
    peepholes: Term | None = None,
    *,
    direction: str,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Term]:
    ways = choice("direction", direction, {"forward": [0], "reverse": [1], "bidirectional": [0, 1]})
    parameters = iter(activation_alpha), iter(activation_beta)
    functions = [activation(name, parameters) for name in activations or [*usual] * len(ways)]
    x = x.transpose(0, 1) if layout else x
    zeros = ops.full((len(ways), x.shape[1], r.shape[-1]), 0, dtype=x.dtype)
    given = [hidden, memory][: 1 + (cell is _lstm)]
    states = [zeros if s is None else s.transpose(0, 1) if layout else s for s in given]
    states = [call.known.respelled(state, 1, x.shape[1]) for state in states]
    if lengths is not None:
        lengths = call.known.respelled(lengths, 0, x.shape[1])
        call.raises(IndexError, "a length is out of range", (lengths < 0) | (lengths > x.shape[0]))
    results = []
    for way, backwards in enumerate(ways):
        biases: Any = _gates(bias[way], 2) if bias else (None, None)
        layer = _Layer(
            products(2, way),
            r[way],
            biases[1],
            peepholes and peepholes[way],
            functions[way * len(usual) :][: len(usual)],
            lambda total: total if clip is None else total.clamp(-clip, clip),
            bool(input_forget or linear_before_reset),
        )
        fed, initial = products(1, way)(x, w[way], biases[0]), [state[way] for state in states]
        step = functools.partial(cell, layer)
        results.append(_direction(call, step, fed, initial, lengths, bool(backwards)))
    outputs, *finals = (ops.stack(parts, -3) for parts in zip(*results, strict=True))
    if layout:
        return [outputs.movedim(2, 0), *(final.transpose(0, 1) for final in finals)]
    return [outputs, *finals]


def _in_floats(place: int, way: int) -> Linear:
    return ops.linear


lstm = functools.partial(_recurrent, _lstm, ["sigmoid", "tanh", "tanh"])

translates("RNN")(functools.partial(_recurrent, _rnn, ["tanh"], _in_floats))
translates("GRU")(functools.partial(_recurrent, _gru, ["sigmoid", "tanh"], _in_floats))
translates("LSTM")(functools.partial(lstm, _in_floats))
