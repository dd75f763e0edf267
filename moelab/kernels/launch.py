"""What every launch needs to know about the card, and the hand-over from one kernel to the next."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from moelab.checks import interpreting
from moelab.tiles import INTERPRETER, Card


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return INTERPRETER
    found: Any = torch.cuda.get_device_properties(device)
    return Card(
        10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin
    )


@functools.cache
def launch_options(device: torch.device, chained: bool = True) -> dict[str, bool]:
    """A chained kernel starts while the one before it drains (Hopper and later).

    It must call `await_inputs` before it touches memory that earlier kernels use.
    Fused multiply-adds are asked for because Triton's default depends on its version.
    """
    on = chained and card_of(device).capability >= 90 and not interpreting()
    return {"CHAINED": on, "launch_pdl": on, "enable_fp_fusion": True}


@triton.jit
def await_inputs(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
