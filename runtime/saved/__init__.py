"""Saved models: what a file holds, how it is written and read, and how it is called."""
