"""The sampler's kernels. B rows, V tokens in the vocabulary.

`cut` turns the filters into a threshold for each row, its *cut*. `draw` samples from what is at or above it.
"""
