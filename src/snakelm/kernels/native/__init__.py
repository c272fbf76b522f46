"""Kernels in C for x86 CPUs, compiled at first use. Each has a path in PyTorch behind it.

The C code trusts its arguments. The modules beside it check them, and are its only callers.
"""
