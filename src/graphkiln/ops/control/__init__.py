"""Control flow, assertions, and the sequences and lists that pass through loops."""
