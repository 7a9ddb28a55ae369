"""Measurements of eggfuse beside its peers. Run them with `make bench`."""
