"""Sweeps over candidate machines. Workers import only `tasks`, which needs no torch."""
