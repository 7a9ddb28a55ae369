"""The parts of the `torch.compile` backend."""
