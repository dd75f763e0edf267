"""Check anyone's routing or experts function on the inputs that have broken other kernels."""

from moelab.testing.expert_cases import check_experts, experts_cases
from moelab.testing.routing_cases import check_routing, routing_cases

__all__ = ["check_experts", "check_routing", "experts_cases", "routing_cases"]
