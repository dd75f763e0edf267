"""See, check and run mixture-of-experts models.

Shape letters, here and in every module: T tokens, E experts, K experts per token, H hidden width,
I expert width, L layers.
"""

from moelab.experts import Backend, run_experts
from moelab.routing import Routing

__all__ = ["Backend", "Routing", "run_experts"]
