"""Walks a `Program`'s ATen graph, calls the converters, and turns guards into checks."""
