"""Lowering and simulation for clusters of VLIW cores whose memories the program manages."""
