"""Runs a model on an NVIDIA GPU. This package needs NumPy, `cuda-bindings` and the driver."""
