"""Race graphkiln against ONNX Runtime and OpenVINO: `python -m benchmarks --help`."""
