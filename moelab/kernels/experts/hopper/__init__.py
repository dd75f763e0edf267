"""The GEMMs of a large batch on Hopper, warp-specialised, in Gluon. `pipeline.py` says how they work.

Triton's interpreter cannot run Gluon, so a CPU tests these only by compiling them.
"""
