"""Matmuls of a few rows on a GPU or DCU: a kernel in CUDA and HIP, and PyTorch's packed ones.

None has run on a device yet. Each is used only where a GEMM profile found it right and fastest.
"""
