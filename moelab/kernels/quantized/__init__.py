"""The inner loops for quantised matrices, and the kernels that make their tokens ready."""
