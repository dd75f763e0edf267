"""Triton kernels, a folder a subject. All import Triton, except `device.py` and the two `tiles.py`."""
