"""Text generation around a compiled decoder: its cache, batching and search. In NumPy alone."""
