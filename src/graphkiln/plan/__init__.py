"""From a graph to kernel groups, and from kernels to stages, streams and memory."""
