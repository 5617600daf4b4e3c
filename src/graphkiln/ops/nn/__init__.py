"""The layers of neural networks: attention, convolution, norms, pooling and recurrence."""
