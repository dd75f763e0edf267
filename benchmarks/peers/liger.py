"""Liger's fused MoE, which is for training."""

import functools
from typing import Any

import triton
from torch import Tensor

from benchmarks.peers import peer, tuning
from moelab.bench.contenders import Run


def _wanted(config: triton.Config) -> bool:
    tile, warps = config.kwargs, config.num_warps
    if "BLOCK_H" in tile:  # the sum over a token's experts
        return (tile["BLOCK_H"], tile["BLOCK_K"], warps) in {(512, 2, 4), (512, 8, 4), (256, 8, 4)}
    if "BLOCK_M" in tile:  # the matrices' gradients
        return (tile["BLOCK_M"], tile["BLOCK_N"], tile["BLOCK_K"]) == (128, 128, 32)
    gemms = {(128, 64, 4, 3), (128, 64, 8, 4), (64, 64, 4, 4)}
    return (tile["BLOCK_N"], tile["BLOCK_K"], warps, config.num_stages) in gemms


@functools.cache
def _tuners() -> list[Any]:
    """Its own search is 230 kernels. This keeps 19 of them."""
    from liger_kernel.ops import fused_moe_kernels

    tuners = [own for own in vars(fused_moe_kernels).values() if isinstance(own, triton.runtime.Autotuner)]
    for tuner in tuners:
        tuner.configs = list(filter(_wanted, tuner.configs)) or tuner.configs
    return tuners


@peer("liger", "liger")
def experts(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Run:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    tuning.autotune_for(tuning.sizes(ids, down), _tuners(), ms=25)
    return functools.partial(LigerFusedMoEFunction.apply, x, gate_up, down, ids.int(), weights)
