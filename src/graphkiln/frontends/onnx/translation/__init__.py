"""Walks an ONNX graph, and calls each node's converter."""
