"""Finds a C compiler, and builds objects and libraries with it."""
