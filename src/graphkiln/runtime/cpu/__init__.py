"""Runs a model on the CPU, through the native runtime that its file holds."""
