"""One tiny step of the one-sided all-to-all, with every rank's bytes kept after every phase."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moelab.checks import check_choice, check_int, check_tensor
from moelab.experts import run_experts
from moelab.layer import MoE
from moelab.layout import Region, WorkspaceLayout
from moelab.parallel import modes
from moelab.parallel.all_to_all import AllToAll
from moelab.routing import Routing

PHASES = ("before", "take_slots", "send", "meet", "clear_unused", "compute", "meet_again", "pull")
MOST = 4  # ranks, tokens a rank and choices a token that one picture can hold


@dataclass(frozen=True, eq=False, repr=False)
class ExchangeRecording:
    """What `record_exchange` returns. Tokens are numbered through the ranks, and tensors are on the CPU.

    Attributes:
        workspaces: for each phase, in order, every rank's bytes after it: [R, bytes].
        regions: where things lie in them.
        experts: each rank's range of experts.
        tokens: each rank's range of tokens.
        x, routing: what was dispatched.
        y: what combine returned, which is the layer's output without any shared expert.
    """

    workspaces: dict[str, Tensor]
    regions: dict[str, Region]
    experts: list[range]
    tokens: list[range]
    x: Tensor
    routing: Routing
    y: Tensor

    def view(self, phase: str, rank: int, region: str) -> Tensor:
        """A region of a rank's workspace after a phase, typed and shaped."""
        check_choice("phase", phase, PHASES)
        check_int("rank", rank, 0, len(self.tokens) - 1)
        check_choice("region", region, self.regions)
        return self.regions[region].view(self.workspaces[phase][rank])

    def path(self, token: int) -> tuple[int, list[tuple[int, int]]]:
        """A token's own rank, and the (target rank, slot) of each copy, as its rank's tables have them."""
        check_int("token", token, 0, len(self.x) - 1)
        home = next(rank for rank, own in enumerate(self.tokens) if int(token) in own)
        targets, slots = (
            self.view("pull", home, table)[token - self.tokens[home].start].tolist()
            for table in ("topk_target_ranks", "topk_send_indices")
        )
        return home, [(target, slot) for target, slot in zip(targets, slots, strict=True) if target >= 0]

    def __repr__(self) -> str:
        return f"ExchangeRecording({len(self.x)} tokens on {len(self.tokens)} ranks: {', '.join(PHASES)})"


@torch.no_grad()
def record_exchange(
    layer: MoE, inputs: Sequence[Tensor], *, earlier: Sequence[Tensor] | None = None
) -> ExchangeRecording:
    """Run a layer's routed experts on virtual ranks, and keep the workspaces after each phase.

    Args:
        layer: with a top-k of at most 4. The exchange runs on its device.
        inputs: [tokens,H] for each rank: at most 4 ranks, of at most 4 tokens.
        earlier: the inputs of a step to run first on the same workspace, which leaves stale bytes.
    """
    if not isinstance(layer, MoE):
        raise TypeError(f"layer must be a moelab.MoE, got {type(layer).__name__}")
    if layer.expert_weights.quantized:
        raise ValueError("layer must not be quantised: for its packed payloads, see simulate(...).all_to_all")
    check_int("the layer's top_k", layer.top_k, 1, MOST)
    _check_step("inputs", inputs, layer)
    steps = [inputs]
    if earlier is not None:
        _check_step("earlier", earlier, layer)
        if len(earlier) != len(inputs):
            raise ValueError(f"earlier must have the {len(inputs)} ranks of inputs, got {len(earlier)}")
        steps.insert(0, earlier)
    most = max(len(own) for step in steps for own in step)
    layout = WorkspaceLayout(
        ranks=len(inputs), max_tokens=most, hidden=layer.hidden, top_k=layer.top_k, dtype=layer.down.dtype
    )
    kept: dict[str, Tensor] = {}

    def keep(phase: str) -> None:
        kept["meet_again" if phase in kept else phase] = torch.stack(exchange.workspaces).cpu()

    exchange = AllToAll(layout, layer.num_experts, device=layer.down.device, watch=keep)
    for step in steps:
        kept.clear()
        keep("before")
        counts = [len(own) for own in step]
        x, routing = layer.route_tokens(torch.cat(list(step)), None)
        for rank, batch in enumerate(exchange.dispatch(x, routing, counts)):
            assert batch.out is not None
            part = modes.cut(layer.expert_weights, "DEP", rank, len(counts))._asdict()
            del part["dtype"]
            # Made local, the ids of other ranks' experts fall outside the range, and so mean "no expert".
            local = Routing(batch.routing.ids - exchange.experts[rank].start, batch.routing.weights)
            batch.out.copy_(
                run_experts(batch.x, local, **part, backend=layer.backend, weight_input=layer.weight_input)
            )
        keep("compute")
        y = exchange.combine()
    tokens = [range(sum(counts[:rank]), sum(counts[: rank + 1])) for rank in range(len(counts))]
    routing = Routing(routing.ids.cpu(), routing.weights.cpu())
    return ExchangeRecording(kept, exchange.regions, exchange.experts, tokens, x.cpu(), routing, y.cpu())


def _check_step(name: str, step: Sequence[Tensor], layer: MoE) -> None:
    if not isinstance(step, list | tuple):
        raise TypeError(f"{name} must be a list with a tensor for each rank, got {type(step).__name__}")
    check_int(f"the number of ranks in {name}", len(step), 1, min(MOST, layer.num_experts))
    for own in step:
        check_tensor(f"each of {name}", own, ("T", layer.hidden), (layer.down.dtype,), layer.down.device)
    check_int(f"the most tokens on one rank in {name}", max(map(len, step)), 1, MOST)


def check_recording(recording: object) -> None:
    if not isinstance(recording, ExchangeRecording):
        raise TypeError(f"recording must come from record_exchange, got {type(recording).__name__}")
