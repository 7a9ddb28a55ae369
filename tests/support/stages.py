"""The stages of a compile, one at a time."""

from eggfuse.egraph import interpreter
from eggfuse.egraph.operators import sources
from eggfuse.egraph.term import subterms
from eggfuse.frontends.torch import tensors
from eggfuse.frontends.torch.boundary import import_program
from eggfuse.frontends.torch.capture import capture


def imported(model, *args):
    return import_program(capture(model, args, {}))


def given(program, *args):
    """Arrays for an imported program's inputs and weights."""
    values = dict(zip(program.graph.inputs, (*args, *program.state), strict=True))
    return {term: tensors.to_array(value) for term, value in (values | program.weights).items()}


def interpreted(program, *args):
    return list(map(tensors.to_tensor, interpreter.run(program.graph, given(program, *args))))


def operators_in(graph):
    return [term.op.name for term in subterms(graph.roots) if term.operands]


def input_like(name, tensor):
    dtype, shape = tensors.type_of(tensor)
    return sources.input_(name=name, dtype=dtype, shape=shape)
