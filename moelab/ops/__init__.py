"""The kernels as `torch.library` ops, and the functions that choose between a kernel and its twin."""
