"""Triton kernels, one idea a file. Importing any of them imports Triton."""
