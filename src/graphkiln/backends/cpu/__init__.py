"""The CPU back end: C with vector extensions."""
