"""Reads ONNX files, their weights and their external data."""
