"""Passes that decide how tensors are stored: types, layouts and fusion."""
