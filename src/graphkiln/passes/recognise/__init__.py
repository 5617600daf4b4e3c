"""Passes that find GELU, norms, attention and causal masks in spelled-out graphs."""
