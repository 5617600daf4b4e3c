"""The GEMM that matmul, convolution and attention are built on, in floats or int8.

A "term" is one position along the reduction axis (K), and a "sum" is one accumulator. A "panel" is
some columns of the right operand, packed, and a "slice" is some of a panel's terms.
"""
