"""The experts' kernels. `forward.py` and `backward.py` launch them, and `grouped.py` is the main GEMM.

A *pair* is one (token, expert) choice, numbered t * K + k. A GEMM multiplies rows of length D by an
expert's [N,D] matrix. Its tile is BLOCK_M by BLOCK_N, and it steps along D by BLOCK_K.
"""
