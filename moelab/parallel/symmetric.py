"""Memory that every process of a group can address. Torch's private API for it is used here alone."""

import os
import tempfile
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from moelab.parallel.processes import Processes


def obstacle(peers: "Processes", device: torch.device) -> str | None:
    """Why the ranks cannot share memory, or None. Every rank must call it, and gets the same answer."""
    card = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else device.type
    hosts, cards = zip(*peers.roll_call([os.uname().nodename, card]), strict=True)
    if len(set(hosts)) > 1:
        return "the ranks are on several machines"
    overlap = "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"
    if device.type == "cuda" and len(set(cards)) < len(cards) and os.environ.get(overlap) != "1":
        return f"some ranks share a GPU, which torch allows only with {overlap}=1"
    try:
        allocate(peers, 128, device)
    except (RuntimeError, OSError) as error:
        if peers.link.lost:
            raise
        return f"the ranks cannot map each other's memory: {error}"
    return None


def allocate(peers: "Processes", nbytes: int, device: torch.device) -> list[Tensor]:
    """Every rank's `nbytes`, zeroed. Every rank must call it, and if one fails, all do."""
    with peers.before_roll_call():
        workspaces = _on_gpus(peers, nbytes, device) if device.type == "cuda" else _in_a_file(peers, nbytes)
    peers.roll_call()  # nobody writes to a peer that has yet to zero its bytes
    return workspaces


def _on_gpus(peers: "Processes", nbytes: int, device: torch.device) -> list[Tensor]:
    from torch.distributed import _symmetric_memory

    with torch.cuda.device(device):
        own = _symmetric_memory.empty(nbytes, dtype=torch.uint8, device=device).zero_()
        torch.cuda.synchronize()
        handle: Any = _symmetric_memory.rendezvous(own, peers.group)
        # A peer's view is valid for as long as `own` lives, which the list sees to.
        return [
            own if rank in peers.held else handle.get_buffer(rank, (nbytes,), torch.uint8)
            for rank in range(peers.size)
        ]


def _in_a_file(peers: "Processes", nbytes: int) -> list[Tensor]:
    """Each rank maps every rank's temporary file, which is deleted once all have done so."""
    with tempfile.NamedTemporaryFile(prefix="moelab-") as file:
        file.truncate(nbytes)
        paths = peers.roll_call(file.name)
        if not all(map(os.path.exists, paths)):
            raise OSError("the ranks do not share a temporary folder")
        workspaces = [torch.from_file(path, shared=True, size=nbytes, dtype=torch.uint8) for path in paths]
        peers.roll_call()
    return workspaces
