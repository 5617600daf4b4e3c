"""Evaluation with NumPy: of whole graphs, and of what is known at compile time."""
