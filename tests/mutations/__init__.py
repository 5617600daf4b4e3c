"""Damaged files must give a result or a GraphkilnError. docs/testing.md has the method."""
