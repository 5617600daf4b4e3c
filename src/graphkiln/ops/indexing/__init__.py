"""Operators whose positions come from data: gather, scatter, subscripts and sorting."""
