"""The sampler's kernels. B rows, V tokens in the vocabulary.

`cut` turns the filters into one lowest logit for each row, and `draw` samples from what is at or above it.
"""
