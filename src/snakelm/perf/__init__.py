"""Device peaks, the GEMM profile and MFU."""
