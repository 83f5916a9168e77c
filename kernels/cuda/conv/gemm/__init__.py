"""Convolution as an implicit GEMM. gemm.cu has the kernels, and gemm.py plans them."""
