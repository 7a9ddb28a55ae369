"""Joins kernels into a program: buffers, steps, the thread pool and object files."""
