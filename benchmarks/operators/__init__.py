"""The operator sweep: small graphs, drawn from a seed, raced against ONNX Runtime."""
