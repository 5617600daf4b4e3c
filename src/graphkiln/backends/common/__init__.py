"""What the CPU and CUDA back ends share."""
