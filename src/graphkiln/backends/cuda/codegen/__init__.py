"""Writing Triton: a kernel's lines and parameters, expressions as blocks, and tiled loops."""
