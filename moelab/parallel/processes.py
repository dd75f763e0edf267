"""Real ranks on torch.distributed. Every wait has a limit, and an error names the rank that is missing."""

import contextlib
import dataclasses
import json
import time
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moelab.parallel import symmetric
from moelab.parallel.virtual import add

MESSAGE_BYTES = 4096
GRACE = 3.0  # seconds that a rank goes on waiting once something looks wrong
ROLL_CALL, PROBE = range(2)  # tags


class PeerError(RuntimeError):
    """Another rank's fault."""


@dataclasses.dataclass
class GroupLink:
    """What all the layers on one group share."""

    line: Any  # connections of our own, on the host: they work beside NCCL, and after a collective has failed
    lost: str | None = None  # why the ranks are out of step, for good
    calls: int = 0  # of any layer, so far
    posted: list[Any] = dataclasses.field(default_factory=list)  # a transfer lasts as long as its handle
    # Held if we give up on it: gloo's thread aborts the process if it frees the tensors while Python exits.
    unfinished: Any = None
    obstacles: dict[torch.device, str | None] = dataclasses.field(default_factory=dict)
    exchanges: dict[Any, Any] = dataclasses.field(default_factory=dict)


_links: "weakref.WeakKeyDictionary[Any, GroupLink]" = weakref.WeakKeyDictionary()


def name_ranks(ranks: Iterable[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in sorted(ranks))


def fingerprint(*tensors: Tensor) -> str:
    """A checksum of about a thousand elements from each, spread evenly."""
    checksum = 0
    for tensor in tensors:
        if tensor.numel() and not tensor.is_meta:
            sample = tensor.detach().reshape(-1)[:: tensor.numel() // 1024 | 1]
            checksum = zlib.crc32(sample.cpu().double().numpy().tobytes(), checksum)
    return f"#{checksum:08x}"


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
        if group not in _links:
            _links[group] = GroupLink(self._connect(group.get_group_store()))
        self.link = _links[group]
        self.exchanges = self.link.exchanges

    @property
    def group(self) -> Any:
        if (group := self._group()) is None:
            raise RuntimeError("the process group has been destroyed")
        return group

    def _connect(self, store: Any) -> Any:
        attempt = store.add(f"moelab/attempts{self.held.start}", 1)  # a store may outlive its group
        store = dist.PrefixStore(f"moelab/{attempt}", store)
        keys, limit = [f"here{rank}" for rank in range(self.size)], timedelta(seconds=self.timeout)
        store.set(keys[self.held.start], "")
        try:
            store.wait(keys, limit)
        except RuntimeError:
            absent = [rank for rank, key in enumerate(keys) if not store.check([key])]
            if absent:
                raise RuntimeError(f"{name_ranks(absent)} did not join within {self.timeout:g} s") from None
        try:
            return dist.ProcessGroupGloo(store, self.held.start, self.size, limit)
        except RuntimeError as error:
            raise RuntimeError(
                f"{name_ranks(self.held)} cannot reach its peers, which may have given up"
            ) from error

    @contextlib.contextmanager
    def before_roll_call(self) -> Iterator[None]:
        """Report an error here in place of the next roll call, so that all ranks raise and stay in step."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, PeerError):
                self.roll_call(failure=error)
            raise

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """An error here loses the group: the peers would take our next transfer for the one that failed."""
        if self.link.lost is not None:
            raise PeerError(f"this group's ranks are out of step since an earlier error: {self.link.lost}")
        try:
            yield
        except BaseException as error:
            if self.link.lost is None:  # hanging up tells the others
                self.link.lost, self.link.line, self.link.posted = _describe(error), None, []
            raise

    def roll_call(
        self, message: Any = None, failure: BaseException | None = None, patience: float | None = None
    ) -> list[Any]:
        """Every rank's short JSON `message`. One rank's `failure` is raised on the others."""
        text = json.dumps([message, None if failure is None else _describe(failure)])
        inbox = [bytearray(text.encode().ljust(MESSAGE_BYTES)) for _ in range(self.size)]
        buffers = [torch.frombuffer(own, dtype=torch.uint8) for own in inbox]
        me, link, missing = self.held.start, self.link, set()
        with self.in_step():
            link.posted = []
            for peer in set(range(self.size)) - {me}:
                try:
                    link.posted.append((peer, link.line.recv([buffers[peer]], peer, ROLL_CALL)))
                    link.posted.append((peer, link.line.send([buffers[me]], peer, ROLL_CALL)))
                except RuntimeError:
                    missing.add(peer)
            self._blame(missing)  # now, or those who are waiting for that rank would be named too
            deadline = time.monotonic() + (patience or self.timeout)
            for peer, work in link.posted:
                try:
                    work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.1)))
                except RuntimeError:
                    missing.add(peer)
                    if time.monotonic() < deadline - 0.1:  # it hung up
                        break
            self._blame(missing)
        answers = [json.loads(own) for own in inbox]
        for rank, (_, reason) in enumerate(answers):
            if reason and failure is None:
                raise PeerError(f"rank {rank} failed with {reason}")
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
        """Every rank must call it, and gets the same answer."""
        if device not in self.link.obstacles:
            reason = symmetric.obstacle(self.roll_call, device)
            self.link.obstacles[device] = reason or self._try_mapping(device)
        return self.link.obstacles[device]

    def allocate(self, nbytes: int, device: torch.device) -> list[Tensor]:
        """Every rank's `nbytes`, zeroed. Every rank must call it, and if one fails, all do."""
        with self.before_roll_call():
            workspaces = symmetric.allocate(self.roll_call, self.group, nbytes, device)
        self.roll_call()  # nobody writes to a peer that has yet to zero its bytes
        return workspaces

    def all_to_all(
        self, rows: list[Tensor], sent: Sequence[list[int]], received: Sequence[list[int]]
    ) -> list[Tensor]:
        out = rows[0].new_empty(sum(received[0]), rows[0].shape[1])
        self._run(out, self.group.alltoall_base, _bytes(out), _bytes(rows[0]), received[0], sent[0])
        return [out]

    def all_gather(self, rows: list[Tensor]) -> list[Tensor]:
        out = rows[0].new_empty(self.size * len(rows[0]), rows[0].shape[1])
        self._run(out, self.group.allgather, list(_bytes(out).tensor_split(self.size)), _bytes(rows[0]))
        return [out]

    def reduce_scatter(self, partials: list[Tensor]) -> list[Tensor]:
        """Added here, in fp32 and in order of rank. Gloo's own is an all-reduce for each rank."""
        sizes = [[len(partials[0]) // self.size] * self.size]
        return [add(self.all_to_all(partials, sizes, sizes)[0].tensor_split(self.size))]

    def all_reduce(self, partials: list[Tensor]) -> list[Tensor]:
        out = partials[0].clone(memory_format=torch.contiguous_format)  # the backend may own its result
        self._run(out, self.group.allreduce, out)
        return [out]

    def _try_mapping(self, device: torch.device) -> str | None:
        try:
            self.allocate(128, device)
        except (RuntimeError, OSError) as error:
            if self.link.lost:
                raise
            return f"the ranks cannot map each other's memory: {error}"
        return None

    def _run(self, out: Tensor, collective: Callable[..., Any], *args: Any) -> None:
        on_host = not out.is_cuda or "cuda:gloo" in dist.get_backend_config(self.group)
        try:
            work = self.link.unfinished = collective(*args, timeout=timedelta(seconds=self.timeout))
            if on_host:  # or else NCCL's watchdog keeps the time, and the host runs on
                self._watch(work)
            work.wait()
            self.link.unfinished = None
        except PeerError:
            raise
        except RuntimeError as error:  # torch's message has an address at most; a roll call finds the rank
            time.sleep(0.25)  # for a dying process to close all its connections
            self.roll_call(failure=error, patience=min(self.timeout, GRACE))
            raise

    def _watch(self, work: Any) -> None:
        """Wait for a collective, which notices a dead rank only where it reads from that rank directly."""
        gone, seen = set[int](), 0.0
        while not work.is_completed():
            with contextlib.suppress(RuntimeError):
                return work.wait(timedelta(seconds=0.25))
            if not gone:
                gone, seen = set(filter(self._hung_up, range(self.size))), time.monotonic()
            elif time.monotonic() > seen + GRACE:  # it may have done its part, and left
                self._blame(gone)

    def _hung_up(self, peer: int) -> bool:
        try:
            if peer not in self.held:
                self.link.line.recv([torch.empty(1, device="cpu")], peer, PROBE)  # which nobody sends
        except RuntimeError:
            return True
        return False

    def _blame(self, missing: set[int]) -> None:
        if missing:
            self.link.lost = (
                f"no answer from {name_ranks(missing)}, which exited, failed, or did not make the same call "
                f"within {self.timeout:g} s"
            )
            raise PeerError(self.link.lost)


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:300]


def _bytes(rows: Tensor) -> Tensor:
    """Bytes, because gloo moves neither fp8 nor 16-bit integers."""
    flat = rows.contiguous().as_strided((rows.numel(),), (1,))
    return flat.view(torch.uint8).view(len(rows), rows.shape[1] * rows.itemsize)
