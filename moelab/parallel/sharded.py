"""The module that `shard` returns: one real rank's part of an `MoE`."""

import functools
import reprlib
import warnings
import weakref
import zlib
from collections.abc import Collection, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moelab._compat import ddp_tensors, running_ddp
from moelab.experts.slots import SlotMap
from moelab.layer.moe import MoE, check_version, shape_as
from moelab.parallel import modes, optimizers
from moelab.parallel.all_to_all import AllToAll, check_counts
from moelab.parallel.gradients import Call, Mean
from moelab.parallel.placing import Row, check_row_for, follow, move_experts, slot_states
from moelab.parallel.processes import Processes, fingerprint, name_ranks
from moelab.parallel.runner import Runner, prepare_work
from moelab.quantized.matrices import PER_MATRIX, Quantized, assemble
from moelab.routing import Routing
from moelab.weights import ExpertWeights

PARTS = ("gate_up", "down", "gate_up_bias", "down_bias")
PER_RANK = (*PARTS, *(f"{name}.{tensor}" for name in PARTS[:2] for tensor in PER_MATRIX))  # state_dict keys
STATE_VERSION = 2


class ShardedMoE(MoE):
    """It has a copy of this rank's part of the experts, and the layer's own router and shared expert.

    Attributes that the rest of `moelab.parallel` uses:
        label: describes the whole layer, in the same words on every rank.
        averaging: how far the experts' gradients have been averaged.
        replaced: by id, the parameters that `shard` or `place` has replaced, which no optimiser should hold.
    """

    def __init__(self, layer: MoE, runner: Runner, label: str, row: Sequence[int]) -> None:
        super().__init__(**_arguments(layer), device="meta")
        own = modes.cut(layer.expert_weights, runner.mode, runner.peers.held.start, runner.peers.size, row)
        _fill(self, own, layer, _trained(layer))
        self.mode, self.runner, self.label, self.averaging = runner.mode, runner, label, Mean()
        self._slots = SlotMap(row, layer.num_experts, layer.down.device) if row else None
        self._captured = False
        self._ddp: weakref.ref[nn.Module] | None = None  # the last one that was found harmless
        self.replaced = weakref.WeakValueDictionary(
            {id(p): p for p in layer.expert_weights if torch.is_tensor(p)}
        )
        self.register_state_dict_post_hook(_label_parts)
        optimizers.watch(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        optimizers.watch(self)

    def __setattr__(self, name: str, value: Any) -> None:
        # `fully_shard` sets a DTensor, and the older FSDP a piece of its flat parameter.
        if name in PARTS and torch.is_tensor(value) and (type(value) is not nn.Parameter or value.ndim < 2):
            raise TypeError(f"{name} must be a plain Parameter: FSDP must ignore a sharded layer's experts")
        super().__setattr__(name, value)

    def _check_matrices(self, name: str, shape: torch.Size) -> None:
        """A rank's part has sizes of its own."""

    @property
    def peers(self) -> Processes:
        return cast(Processes, self.runner.peers)

    @property
    def comm(self) -> str:
        return self.runner.comm

    @property
    def reason(self) -> str:
        return self.runner.reason

    @property
    def all_to_all(self) -> AllToAll | None:
        """The workspace that the last call used, if it was one-sided."""
        return self.runner.exchange

    @property
    def row(self) -> tuple[int, ...]:
        """The expert in each slot, or () without a placement."""
        return self._slots.row if self._slots else ()

    @property
    def placement(self) -> Tensor | None:
        """[slots] int64: a copy of the row in force, for all ranks. None if the layer was given none."""
        return torch.tensor(self.row, device="cpu") if self._slots else None

    @property
    def part_label(self) -> str:
        """Which part of the layer this rank holds, as a key of a checkpoint."""
        label = f"rank {self.peers.held.start} of {self.peers.size} in {self.mode[1:]}"  # EP or TP
        label += ", interleaved" * self.interleaved
        moved = self.row not in ((), tuple(range(self.num_experts)))
        return f"{label}, placement {_row_checksum(self.row)}" if moved else label

    @property
    def parts(self) -> dict[str, nn.Parameter]:
        return {name: part for name in PARTS if isinstance(part := getattr(self, name, None), nn.Parameter)}

    @property
    def packed_parts(self) -> dict[tuple[Quantized, str], Tensor]:
        """The tensors of quantised matrices that have an entry for each slot."""
        owners = [w for w in (self.gate_up, self.down) if isinstance(w, Quantized)]
        return {(w, name): t for w in owners for name in PER_MATRIX if (t := getattr(w, name)) is not None}

    def place(self, placement: Row, *, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Change the placement between steps. Every rank calls it, with the same row.

        A rank receives only the experts that it lacks, from ranks that hold them. If the layer had a
        placement with as many slots, its tensors are updated in place, and captured CUDA graphs stay valid.
        Gradients move with their experts, and so does the state of `optimizer`: pass it when training.
        """
        peers, old, parts, packed = self.peers, self.row, self.parts, self.packed_parts
        with peers.before_roll_call():
            row = check_row_for(self, placement, self.mode, peers.size)
            if self.down.device.type == "meta":
                raise ValueError("a layer on the meta device has no experts to move: use shard(placement=)")
            states = slot_states(parts, optimizer)
        kind = f"{self.expert_weights.storage}, with {[*map(' '.join, states)]}"
        peers.agree(f"{describe_row(row)} to follow {describe_row(self.row)} in {self.label}, {kind}")
        with peers.in_step(), torch.inference_mode(False), torch.no_grad():
            tensors: dict[Any, Tensor] = {**parts, **states}
            tensors |= {key: t.view(torch.uint8) for key, t in packed.items()}
            results = move_experts(peers, list(tensors.values()), old or range(self.num_experts), row)
            moved = dict(zip(tensors, results, strict=True))
            if any(moved[key] is not t for key, t in tensors.items()):  # the rank's number of slots changed
                for name, part in parts.items():
                    setattr(self, name, nn.Parameter(moved[name], part.requires_grad))
                    part.grad, self.replaced[id(part)] = None, part
                follow(parts, self.parts, {key: moved[key] for key in states}, optimizer)
                for (owner, name), t in packed.items():
                    setattr(owner, name, moved[owner, name].view(t.dtype))
        if self._slots and len(row) == len(old):
            self._slots.update(row)
        else:
            self._slots = SlotMap(row, self.num_experts, self.down.device)
        if optimizer is not None:
            optimizers.adopt(optimizer, up_to_date=True)
        if self._captured and len(row) != len(old):
            self._captured = False
            warnings.warn(
                "capture this layer's CUDA graphs again: they last only from one placement to another with "
                "as many slots",
                stacklevel=2,
            )

    @torch.no_grad()
    def unshard(self) -> MoE:
        """The whole layer, on every rank. All call it. It has this one's own router and shared expert.

        A tensor is frozen if it is on every rank that holds a part of it.
        """
        peers = self.peers
        setting = f"the whole of {self.label}, {describe_row(self.row)}, {self.expert_weights.storage}"
        trained = peers.agree(setting, _trained(self))
        with peers.in_step():
            weights = modes.join(self.expert_weights, self, self.mode, peers.size, self.row, peers.all_gather)
        whole = MoE(**_arguments(self), device="meta")
        _fill(whole, weights, self, {name for names in trained for name in names})
        return whole

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw the whole layer and keep this rank's part, so give all ranks one seed."""
        if self.expert_weights.quantized:
            super().reset_parameters()  # which refuses
        if not self.down.is_meta:
            bias, peers = self.gate_up_bias is not None, self.peers
            whole = MoE(**_arguments(self), bias=bias, device=self.down.device, dtype=self.down.dtype)
            own = modes.cut(whole.expert_weights, self.mode, peers.held.start, peers.size, self.row)
            for name, parameter in self.named_parameters(recurse=False):
                parameter.copy_(getattr(own if name in PARTS else whole, name))

    def forward(
        self, x: Tensor, routing: Routing | None = None, *, tokens_per_rank: Sequence[int] | None = None
    ) -> Tensor:
        """Every rank calls it, with no tokens if it has none.

        The ranks first tell each other their token counts, on the host. If all pass the same
        `tokens_per_rank`, they skip that.
        """
        run = torch.compiler.disable(self._forward) if torch.compiler.is_compiling() else self._forward
        return run(x, routing, tokens_per_rank)

    def _forward(self, x: Tensor, routing: Routing | None, tokens_per_rank: Sequence[int] | None) -> Tensor:
        peers, same_tokens = self.peers, not modes.MODES[self.mode].own_tokens
        self._check_ddp()
        capturing = isinstance(x, Tensor) and x.is_cuda and torch.cuda.is_current_stream_capturing()
        if tokens_per_rank is None:
            with peers.before_roll_call():
                work = prepare_work(self, x, routing, self.expert_weights)
            kind = f"{work.x.dtype} on {x.device.type}, K {work.routing.ids.shape[1]}"
            setting = f"{self.label}, {kind}, weight_input {self.weight_input}, chunks of {self.max_tokens}"
            setting += f", {describe_row(self.row)}"
            if same_tokens:
                ids, weights = work.routing
                which = fingerprint(work.x, ids.long(), weights.float()) if self.runner.check else "unchecked"
                setting += f", {len(work.x)} tokens {which} (mode {self.mode} needs the same on all)"
            own = [len(work.x), torch.is_grad_enabled(), bool(work.needing_grad())]
            replicated = self.replicated_checksum() if self.runner.check and not capturing else "unchecked"
            counts, enabled, needed, theirs = zip(*peers.agree(setting, [*own, replicated]), strict=True)
            if drifted := [rank for rank, other in enumerate(theirs) if other != theirs[0]]:
                raise RuntimeError(
                    f"the router or shared expert of {name_ranks(drifted)} has drifted from rank 0's: pass "
                    "group= to update_bias, and train under moelab.parallel.data_parallel"
                )
        else:
            counts, me = check_counts(tokens_per_rank, peers.size), peers.held.start
            if same_tokens and len(set(counts)) > 1:
                raise ValueError(f"tokens_per_rank must be all equal in mode {self.mode}, got {list(counts)}")
            with peers.in_step():  # the others are going ahead, whatever this rank finds
                work = prepare_work(self, x, routing, self.expert_weights)
                if counts[me] != len(work.x):
                    raise ValueError(
                        f"tokens_per_rank[{me}] must be this rank's {len(work.x)} tokens, got {counts[me]}"
                    )
            enabled, needed = (), (bool(work.needing_grad()),)
        self.runner.choose(self, work.routing.ids.shape[1])
        self._captured |= capturing
        peers.link.calls += 1
        call = None
        if any(needed) and torch.is_grad_enabled():  # another rank's gradients may pass through this one
            call = self._call(enabled, same_tokens and self.runner.check and tokens_per_rank is None)
            for part in self.parts.values():  # here, since `place`, a move or a copy makes new ones
                if part.requires_grad and "mean_hook" not in vars(part):
                    vars(part)["mean_hook"] = part.register_hook(self.averaging.hook)
        return shape_as(self.runner.run(self, [work], counts, self._slots, call)[0], x)

    def replicated_checksum(self) -> str:
        """A checksum of what all ranks must keep equal, but for what FSDP has cut up."""
        matrices = (*self.router.parameters(), self.shared_gate_up, self.shared_down)
        whole = [t for t in matrices if type(t) is nn.Parameter and t.ndim > 1]
        return fingerprint(*whole, *(t for key, t in self.router.named_buffers() if key == "selection_bias"))

    def _check_ddp(self) -> None:
        """Refuse a call from a DDP that takes the different ranks' parts for copies of one."""
        ddp = running_ddp()
        if ddp is None or (self._ddp is not None and self._ddp() is ddp):
            return
        part = self.down.values if isinstance(self.down, Quantized) else self.down
        if any(p is part for p in ddp_tensors(ddp)):
            own, its = (set(dist.get_process_group_ranks(g)) for g in (self.peers.group, ddp.process_group))
            if len(own & its) > 1:
                raise RuntimeError(
                    "DistributedDataParallel takes this layer's experts for replicated, and may have "
                    "overwritten them with rank 0's: build the model again, and wrap it with "
                    "moelab.parallel.data_parallel"
                )
        self._ddp = weakref.ref(ddp)

    def _call(self, grad_enabled: Sequence[bool], same_loss: bool) -> Call:
        row = self.row

        def why_not() -> str | None:
            if off := [rank for rank, enabled in enumerate(grad_enabled) if not enabled]:
                return f"the backward pass needs every rank, and {name_ranks(off)} ran with gradients off"
            if self.row != row:
                return "place() came between this forward pass and its backward: call it between steps"
            return None

        return Call(f"the group's call {self.peers.link.calls}, to {self.label}", same_loss, why_not)

    def get_extra_state(self) -> Tensor:
        """The same on all ranks: the version, E, the number of ranks and the row."""
        return torch.tensor([STATE_VERSION, self.num_experts, self.peers.size, *self.row], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """It was compared before anything was loaded."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        key, rank, ranks = f"{prefix}_extra_state", self.peers.held.start, self.peers.size
        saved = state[key].tolist() if key in state else [1, rank, ranks]
        check_version(saved[0], STATE_VERSION)
        if saved[0] == 1 and saved[1:3] != [rank, ranks]:  # version 1 has the rank here, and no labels
            raise ValueError(
                f"this state_dict is the part of rank {saved[1]} of {saved[2]}, and this is rank {rank} "
                f"of {ranks}: save one for each rank, or load the whole layer and then shard it"
            )
        row, in_order = tuple(saved[3:]), tuple(range(self.num_experts))
        parts = [prefix + name for name in PER_RANK if prefix + name in state]
        if parts and (row or in_order) != (self.row or in_order):
            mend = f"first place(state_dict[{key!r}][3:])" if row else "shard without one, and load it"
            raise ValueError(
                f"this state_dict has {describe_row(row)}, and the layer has {describe_row(self.row)}: {mend}"
            )
        state.update({name: optimizers.unlabel(state[name], self.part_label) for name in parts})
        super()._load_from_state_dict(state, prefix, *args)

    def extra_repr(self) -> str:
        place = f"rank {self.peers.held.start} of {self.peers.size}"
        place += f", {len(self.row)} slots" if self._slots else ""
        return f"{super().extra_repr()}, {place}, mode={self.mode!r}, comm={self.comm!r}"


def _label_parts(layer: ShardedMoE, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for key in state.keys() & {prefix + name for name in PER_RANK}:
        state[key] = {layer.part_label: state[key]}


def _arguments(layer: MoE) -> dict[str, Any]:
    sizes = ("hidden", "width", "num_experts", "top_k", "shared_width", "max_tokens")
    options = ("router", "backend", "activation", "weight_input", "batch_invariant", "interleaved")
    return {name: getattr(layer, name) for name in (*sizes, *options)}


def _trained(layer: MoE) -> list[str]:
    return [name for name in PARTS if getattr(getattr(layer, name), "requires_grad", False)]


def _fill(layer: MoE, weights: ExpertWeights, source: MoE, trained: Collection[str]) -> None:
    """Give `layer` copies of `weights`, frozen unless `trained`, and `source`'s own shared expert."""
    for name in PARTS:
        if isinstance(part := getattr(weights, name), Quantized):
            copies = (t if t is None else t.clone() for t in part.tensors)
            part = assemble(part.format, part.fp4_activations, *copies)
        elif part is not None:
            copy = part.detach().clone(memory_format=torch.contiguous_format)
            part = nn.Parameter(copy, name in trained)
        setattr(layer, name, part)
    layer.shared_gate_up, layer.shared_down = source.shared_gate_up, source.shared_down
    layer.training = source.training


@functools.lru_cache(maxsize=256)
def _row_checksum(row: tuple[int, ...]) -> str:
    """Checkpoints have it in their keys, so it must not change."""
    return f"#{zlib.crc32(repr(list(row)).encode()):08x}"


@functools.lru_cache(maxsize=256)
def describe_row(row: tuple[int, ...]) -> str:
    """Short enough for a roll call, with a checksum of every slot."""
    if not row:
        return "no placement"
    return f"placement {reprlib.repr(list(row))} {_row_checksum(row)}"
