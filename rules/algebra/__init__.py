"""Equations among tensors that hold on any machine."""
