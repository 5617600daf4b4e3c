"""Walks the nodes, and calls their converters."""
