"""The CUDA back end's tests and benchmark, for a machine with a GPU and no network."""
