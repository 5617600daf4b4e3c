"""The CUDA back end: Triton kernels from the kernel groups, compiled ahead of time to cubins."""
