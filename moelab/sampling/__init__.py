"""Drawing tokens from logits, and verifying a draft's."""

from moelab.sampling.draw import sample, sampling_probs
from moelab.sampling.speculate import verify_draft

__all__ = ["sample", "sampling_probs", "verify_draft"]
