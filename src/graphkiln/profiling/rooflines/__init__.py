"""The work that a kernel does, and the best rates at which a CPU or a GPU could do it."""
