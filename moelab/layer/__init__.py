"""The MoE layer and its router, as `nn.Module`s."""

from moelab.layer.moe import MoE
from moelab.layer.router import Router

__all__ = ["MoE", "Router"]
