"""Depth-first execution of consecutive kernels, so that what lies between them stays in cache."""
