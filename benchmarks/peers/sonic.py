"""SonicMoE, whose GEMMs are QuACK's, written in the CuTe DSL."""

import functools
import random
from typing import Any

from torch import Tensor

from benchmarks.peers import peer, tuning
from benchmarks.peers.helpers import interleave
from moelab.bench.contenders import Run

TILES = {(128, 256, False), (256, 128, False), (128, 192, True), (128, 128, True)}  # M, N, ping-pong


@functools.cache
def _gemm_tuners() -> list[Any]:
    """QuACK's own search is 10 to 44 kernels for each GEMM. This keeps those with one of the TILES."""
    import quack.gemm_interface as quack

    tuners = [quack.gemm_tuned, quack.gemm_gated_tuned, quack.gemm_dgated_tuned]
    for tuner in tuners:
        tuner.configs = [
            config
            for config in tuner.configs
            if (gemm := config.kwargs["config"]).device_capacity == 9
            and (gemm.tile_m, gemm.tile_n, gemm.pingpong) in TILES
            and not gemm.swap_ab
            and (gemm.cluster_m == 2 or (tuner is quack.gemm_tuned and gemm.tile_n == 256))
        ]
        random.Random().shuffle(tuner.configs)  # so that processes that compile at once share the work
    return tuners


@peer("sonicmoe", "sonicmoe", "quack", "cute_dsl")
def experts(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Run:
    """Its moe_TC_softmax_topk_layer, after the router. Differentiable if the inputs require gradients."""
    import sonicmoe.functional as sonic
    from sonicmoe.functional.reduction_over_k_gather import token_gather_sum_kernel

    tuning.autotune_for(tuning.sizes(ids, down), _gemm_tuners(), ms=25)
    tuning.autotune_for(tuning.sizes(ids, down), [token_gather_sum_kernel], ms=8)
    (tokens, k), experts, pairs = ids.shape, len(down), ids.numel()
    train = any(tensor.requires_grad for tensor in (x, gate_up, down, weights))
    w1 = gate_up if train else interleave(gate_up)  # in training it reads gate-first rows in place
    ids = ids.int().contiguous()

    def run() -> Tensor:
        scatter, back, gather, counts, offsets = map(ids.new_empty, [pairs] * 3 + [experts, experts + 1])
        sonic.TC_topk_router_metadata_triton(ids, experts, counts, offsets, gather, scatter, back)
        plan = (gather, scatter, back, None, False, sonic.ActivationType.SWIGLU)
        a, h = sonic._UpProjection.apply(
            x, w1.permute(1, 2, 0), None, offsets, pairs, k, *plan, not train, train
        )
        return sonic._DownProjection.apply(
            a, h, down.permute(1, 2, 0), None, weights.float(), offsets, tokens, k, *plan
        )

    return run
