"""Compiles Triton to cubins, in worker processes, and caches them."""
