"""The matrix product that matmul, convolution and attention are built on."""
