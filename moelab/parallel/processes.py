"""Real ranks on torch.distributed. Every wait has a limit, and an error names the rank that is missing."""

import json
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moelab.parallel import symmetric

MESSAGE_BYTES = 4096

# For each group, what all its layers share: the roll call's connections, and the workspaces.
_shared: "weakref.WeakKeyDictionary[Any, tuple[Any, dict[Any, Any], dict[Any, Any]]]" = (
    weakref.WeakKeyDictionary()
)


def name_ranks(ranks: Iterable[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in sorted(ranks))


class Processes:
    """This process's place in a group. The methods are those of `Virtual`, for one held rank."""

    def __init__(self, group: Any, timeout: float) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "torch.distributed has no process group: start under torchrun and call "
                "torch.distributed.init_process_group(), or use moelab.parallel.simulate"
            )
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a ProcessGroup that this process belongs to, got {group!r}")
        self._group, self.timeout = weakref.ref(group), timeout
        self.size, self.held = group.size(), range(group.rank(), group.rank() + 1)
        if group not in _shared:
            _shared[group] = self._connect(dist.PrefixStore("moelab", group.get_group_store())), {}, {}
        self._line, self._obstacles, self.exchanges = _shared[group]

    @property
    def group(self) -> Any:
        if (group := self._group()) is None:
            raise RuntimeError("the process group has been destroyed")
        return group

    def _connect(self, store: Any) -> Any:
        """Connections of our own, on the host: they work beside NCCL, and after a collective has failed."""
        keys, limit = [f"here{rank}" for rank in range(self.size)], timedelta(seconds=self.timeout)
        store.set(keys[self.held.start], "")
        try:
            store.wait(keys, limit)
        except RuntimeError:
            absent = [rank for rank, key in enumerate(keys) if not store.check([key])]
            if absent:
                raise RuntimeError(f"{name_ranks(absent)} did not join within {self.timeout:g} s") from None
        return dist.ProcessGroupGloo(store, self.held.start, self.size, limit)

    def roll_call(self, message: Any = None, failure: BaseException | None = None) -> list[Any]:
        """Every rank's short JSON `message`. One rank's `failure` is raised on the others."""
        reason = failure and f"{type(failure).__name__}: {failure}"[:300]
        text = json.dumps([message, reason]).encode().ljust(MESSAGE_BYTES)
        inbox = [bytearray(text) for _ in range(self.size)]
        buffers = [torch.frombuffer(own, dtype=torch.uint8) for own in inbox]
        me, posted, missing = self.held.start, [], set()
        for peer in set(range(self.size)) - {me}:
            try:
                posted.append((peer, self._line.recv([buffers[peer]], peer, 0)))
                posted.append((peer, self._line.send([buffers[me]], peer, 0)))
            except RuntimeError:
                missing.add(peer)
        deadline = time.monotonic() + (1 if missing else self.timeout)
        known = set(missing)  # those who wait for a rank that is gone are not to blame
        for peer, work in posted:
            try:
                work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.1)))
            except RuntimeError:
                missing.add(peer)
        if missing:
            raise RuntimeError(
                f"no answer from {name_ranks(known or missing)}, which exited or did not make the same call "
                f"within {self.timeout:g} s"
            )
        answers = [json.loads(own) for own in inbox]
        for rank, (_, reason) in enumerate(answers):
            if reason and failure is None:
                raise RuntimeError(f"rank {rank} failed with {reason}")
        return [message for message, _ in answers]

    def agree(self, setting: str, message: Any = None) -> list[Any]:
        """A roll call that raises on every rank unless all describe the same `setting`."""
        settings, messages = zip(*self.roll_call([setting, message]), strict=True)
        for rank, other in enumerate(settings):
            if other != settings[0]:
                raise ValueError(
                    f"the ranks must agree, but rank 0 has {settings[0]}, and rank {rank} has {other}"
                )
        return list(messages)

    def why_no_shared_memory(self, device: torch.device) -> str | None:
        if device not in self._obstacles:
            self._obstacles[device] = symmetric.obstacle(self, device)
        return self._obstacles[device]

    def allocate(self, nbytes: int, device: torch.device) -> list[Tensor]:
        return symmetric.allocate(self, nbytes, device)

    def all_to_all(
        self, rows: list[Tensor], sent: Sequence[list[int]], received: Sequence[list[int]]
    ) -> list[Tensor]:
        out = rows[0].new_empty(sum(received[0]), rows[0].shape[1])
        self._run(out, dist.all_to_all_single, _bytes(out), _bytes(rows[0]), received[0], sent[0])
        return [out]

    def all_gather(self, rows: list[Tensor]) -> list[Tensor]:
        out = rows[0].new_empty(self.size * len(rows[0]), rows[0].shape[1])
        self._run(out, dist.all_gather, list(_bytes(out).tensor_split(self.size)), _bytes(rows[0]))
        return [out]

    def reduce_scatter(self, partials: list[Tensor]) -> list[Tensor]:
        parts = list(partials[0].contiguous().tensor_split(self.size))
        out = torch.empty_like(parts[0])
        self._run(out, dist.reduce_scatter, out, parts)
        return [out]

    def all_reduce(self, partials: list[Tensor]) -> list[Tensor]:
        out = partials[0].clone(memory_format=torch.contiguous_format)  # the backend may own its result
        self._run(out, dist.all_reduce, out)
        return [out]

    def _run(self, out: Tensor, collective: Callable[..., Any], *args: Any) -> None:
        group = self.group
        try:
            work = collective(*args, group=group, async_op=True)
            if out.is_cuda and dist.get_backend(group) != "gloo":
                work.wait()  # NCCL's watchdog keeps the time, and the host runs on
            else:
                work.wait(timedelta(seconds=self.timeout))
        except RuntimeError as error:
            self.roll_call(failure=error)  # torch's message has an address at most; this finds the rank
            raise


def _bytes(rows: Tensor) -> Tensor:
    """Bytes, because gloo moves neither fp8 nor 16-bit integers."""
    flat = rows.contiguous().as_strided((rows.numel(),), (1,))
    return flat.view(torch.uint8).view(len(rows), rows.shape[1] * rows.itemsize)
