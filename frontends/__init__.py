"""Turns a model from another framework into a Graph."""
