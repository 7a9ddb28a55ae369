"""Kernels of several stages, which share tiles so that no large tensor between them is stored."""
