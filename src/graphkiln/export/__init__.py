"""Turns a .kiln file into C libraries, for machines with no Python."""
