"""FlashInfer's samplers, but for those that need its top-k module, which takes four minutes to compile."""

import threading
from typing import Any

from torch import Tensor

from benchmarks.peers import peer
from moelab.bench import samplers


def start_building() -> None:
    """Have nvcc compile both modules side by side. A call that needs one waits for its lock."""
    from flashinfer.jit.cake_sampling import gen_cake_sampling_module
    from flashinfer.jit.sampling import gen_sampling_module

    for spec in (gen_sampling_module(), gen_cake_sampling_module()):
        threading.Thread(target=spec.build, args=(False,), kwargs={"need_lock": True}).start()


@peer("flashinfer", "flashinfer", joint=True)
def rejection(logits: Tensor, temperature: float, top_k: int, top_p: float, seed: int) -> Any:
    """Inverse CDF, with rejection for the filters. Beside top-k, it measures top-p on the whole row."""
    if not top_k or top_p == 1:
        return samplers.flashinfer_cdf(logits, temperature, top_k, top_p, seed)
    from flashinfer import sampling

    return lambda: sampling.top_k_top_p_sampling_from_probs(
        sampling.softmax(logits, temperature), top_k, top_p, filter_apply_order="joint", seed=seed, offset=0
    )


@peer("flashinfer-gumbel", "flashinfer")
def gumbel(logits: Tensor, temperature: float, top_k: int, top_p: float, seed: int) -> Any:
    return samplers.flashinfer_gumbel(logits, temperature, top_k, top_p, seed)


@peer("flashinfer-cake", "flashinfer")
def cake(logits: Tensor, temperature: float, top_k: int, top_p: float, seed: int) -> Any:
    """Its softmax, then its radix top-k with the draw fused in. Only these cells' kernels are fetched."""
    if top_k not in (50, 1000) or len(logits) not in (1, 32, 256) or logits.shape[1] != 151_936:
        return NotImplemented
    from flashinfer import cake_sampling, sampling

    return lambda: cake_sampling.top_k_top_p_sampling_from_probs(
        sampling.softmax(logits, temperature), top_k, float(top_p), philox_seed=seed, philox_offset=0
    )
