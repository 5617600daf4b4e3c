"""Scenarios on a real Ray cluster, each in a network namespace that has only loopback."""
