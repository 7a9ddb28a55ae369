"""The innermost loops, which are written by hand: register tiles, vectors and sums."""
