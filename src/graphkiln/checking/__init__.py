"""Whether a model compiles and is right, and where it is not."""
