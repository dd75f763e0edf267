"""What the choice of tiles and grids needs to know about a GPU."""

import functools
from typing import Any, NamedTuple

import torch


class Device(NamedTuple):
    capability: int  # 80 for an A100, 90 for an H100
    sms: int  # streaming multiprocessors
    shared_memory: int  # the most bytes that one program may have


H100 = Device(90, 132, 232448)
INTERPRETER = H100._replace(sms=2)  # takes Hopper's paths, so that a CPU can test them


@functools.cache
def properties(device: torch.device) -> Device:
    if device.type != "cuda":
        return INTERPRETER
    gpu: Any = torch.cuda.get_device_properties(device)
    return Device(10 * gpu.major + gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


# Triton's own two cost microseconds a call on the host.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
