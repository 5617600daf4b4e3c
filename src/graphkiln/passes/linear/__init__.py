"""Passes that fold scales into weights, and merge matmuls or convolutions."""
