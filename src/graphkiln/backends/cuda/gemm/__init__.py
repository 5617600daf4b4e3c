"""The GEMM, in floats or int8, that matmul and convolution are built on."""
