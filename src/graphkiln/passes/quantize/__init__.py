"""Passes that turn quantised graphs into int8 and weight-only products."""
