"""Captures a PyTorch model, and imports its FX graph."""
