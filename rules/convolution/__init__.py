"""Other ways to compute a convolution."""
