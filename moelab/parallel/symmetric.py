"""Memory that every process of a group can address: torch's symmetric memory on GPUs, and files on CPUs.

Every rank must make each call. `roll_call` gives all ranks each rank's message.
"""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moelab._compat import symmetric_buffers

RollCall = Callable[[Any], list[Any]]


def obstacle(roll_call: RollCall, device: torch.device) -> str | None:
    """Why the ranks' machines or GPUs rule it out, or None. All ranks get the same answer."""
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    hosts, gpus = zip(*roll_call([os.uname().nodename, gpu]), strict=True)
    if len(set(hosts)) > 1:
        return "the ranks are on several machines"
    overlap = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"
    if device.type == "cuda" and len(set(gpus)) < len(gpus) and os.environ.get(overlap) != "1":
        return f"some ranks share a GPU, which torch allows only with {overlap}=1"
    return None


def allocate(roll_call: RollCall, group: Any, nbytes: int, device: torch.device) -> list[Tensor]:
    """Every rank's `nbytes`. Each rank zeroes its own."""
    if device.type == "cuda":
        return symmetric_buffers(nbytes, device, group)
    with tempfile.NamedTemporaryFile(prefix="moelab-") as file:
        file.truncate(nbytes)
        paths = roll_call(file.name)
        if not all(map(os.path.exists, paths)):
            raise OSError("the ranks do not share a temporary folder")
        workspaces = [torch.from_file(path, shared=True, size=nbytes, dtype=torch.uint8) for path in paths]
        roll_call(None)  # the file is deleted only once all have mapped it
    return workspaces
