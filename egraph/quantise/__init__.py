"""Turns a float graph into one whose contractions are int8. This is a step, never an equality."""

from eggfuse.egraph.quantise.forms import Scheme
from eggfuse.egraph.quantise.rewrite import LayerError, Quantised, quantise
from eggfuse.egraph.quantise.structure import float_contractions

__all__ = ["LayerError", "Quantised", "Scheme", "float_contractions", "quantise"]
