"""Whole networks of many architectures, raced against ONNX Runtime with fixed and open sizes."""
