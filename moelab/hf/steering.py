"""Making a live router choose given experts, and weigh them by its own formula."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from moelab._compat import checkpoint_region
from moelab.hf.blocks import Block
from moelab.hf.hooks import Hooks
from moelab.hf.taps import MASKED_FILL, TOP_K, trace_ids
from moelab.layer import Router
from moelab.layer.presets import PRESETS
from moelab.reference.routers import weigh
from moelab.routing import Routing

_TAKEN: weakref.WeakSet[Any] = weakref.WeakSet()


def take_choice(block: Block, hooks: Hooks) -> None:
    """One thing at a time may decide a block's experts: a replay could force one that a ban has removed."""
    if block.experts in _TAKEN:
        raise ValueError(
            f"layer {block.layer} is already inside a replay, or an intervene with ban or top_k. These do "
            "not nest: give one intervene all the changes"
        )
    _TAKEN.add(block.experts)
    hooks.callback(_TAKEN.discard, block.experts)


class Steering(TorchFunctionMode):
    """While this is entered, and until `check`, a top-K of [N,E] scores returns `ids` and their scores.

    All that a router does after its top-k (gathering unbiased scores, normalising, scaling) is then its own
    code, so no family's formula is copied here.

    Args:
        ids: [N,K] integer. A row of -1, such as padding, keeps the router's choice.
        where: names the layer in errors.
    """

    def __init__(self, ids: Tensor, num_experts: int, where: str) -> None:
        super().__init__()
        self.ids, self.forced, self.num_experts, self.where = ids, (ids >= 0).any(1), num_experts, where
        self._choosing, self._region = True, checkpoint_region()
        self._masked: tuple[Tensor, Tensor] | None = None  # the last masked_fill's result and input

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._choosing and func in MASKED_FILL and args:
            self._masked = (result, args[0].expand_as(result))
        elif self._choosing and func in TOP_K:
            return self._top_k(args[0] if args else kwargs["input"], result)
        return result

    def _top_k(self, scores: Tensor, live: Any) -> Any:
        if live.indices.shape != (*scores.shape[:-1], self.ids.shape[1]):
            return live
        if live.indices.numel() != self.ids.numel() or scores.shape[-1] < self.num_experts:
            return live  # a choice of groups, or within them
        if scores.shape[-1] > self.num_experts:
            raise ValueError(
                f"cannot replay {self.where}: its router has {scores.shape[-1]} choices for "
                f"{self.num_experts} experts, and a trace does not hold the others, such as skipping a layer"
            )
        ids, changed = self._choose(live.indices)
        if self._masked is not None and self._masked[0] is scores:
            # DeepSeek-V2 takes its weights from here, after zeroing the groups that it would not have chosen.
            scores = torch.where(changed, self._masked[1], scores)
        return type(live)((scores.gather(-1, ids), ids))

    def select(self, router: Router, original: Callable[[Tensor], Routing], logits: Tensor) -> Routing:
        """In place of `Router.select`, whose choice is made by a sort or in a kernel."""
        self._choosing = False
        live, method = original(logits), PRESETS[router.preset].method
        if live.ids.shape != self.ids.shape or method == "sparse_mixer":
            return live
        ids, changed = self._choose(live.ids)
        if method == "round_robin" or not changed.any():
            return Routing(ids, live.weights)
        size = 1 if router.batch_invariant else len(ids)
        weights = [
            weigh(rows, chosen, router.score, router.normalize, router.scale)
            for rows, chosen in zip(logits.split(size), ids.split(size), strict=True)
        ]
        return Routing(ids, torch.where(changed, torch.cat(weights), live.weights))  # keeps a kernel's bits

    def check(self, ids: Tensor) -> None:
        """`ids` are about to reach the experts. A router that was not steered must have agreed by itself."""
        self._choosing, self._masked = False, None
        if ids.shape != self.ids.shape:
            raise ValueError(
                f"cannot replay {self.where}: the trace has top-{self.ids.shape[1]} for these "
                f"{len(self.ids)} tokens, and the layer routes with ids of shape {list(ids.shape)}"
            )
        ids = trace_ids(ids, self.num_experts).cpu()
        if (ids.sort().values != self.ids.sort().values)[self.forced].any():
            raise ValueError(
                f"cannot replay {self.where}: it chose other experts than the trace's, and not by a top-k "
                "of its scores or a moelab.Router's, so it has no weights for the trace's. Sparse mixers "
                "(Phi-3.5-MoE), hash tables and a `routing` passed to the layer are like this."
            )

    def _choose(self, live: Tensor) -> tuple[Tensor, Tensor]:
        """The ids to use, shaped as `live`, and [..., 1] bool: the rows in which they are not `live`."""
        if checkpoint_region() not in (None, self._region):
            raise ValueError(f"cannot replay {self.where}: checkpoint the whole block, not its router alone")
        if (self.ids[self.forced] < 0).any():
            raise ValueError(
                f"cannot replay {self.where}: the trace mixes -1 (no expert) with experts, and the router "
                f"weighs exactly {self.ids.shape[1]} experts for each token"
            )
        ordered = self.ids[self.forced].sort().values
        if len(repeats := (ordered[:, 1:] == ordered[:, :-1]).any(1).nonzero()):
            raise ValueError(
                f"cannot replay {self.where}: the trace gives a token experts "
                f"{ordered[int(repeats[0])].tolist()}, and a top-k never repeats one. Engines leave zeros "
                "for padding, dense layers and tokens that they did not capture."
            )
        forced = self.forced.to(live.device).view(*live.shape[:-1], 1)
        ids = torch.where(forced, self.ids.to(live).view(live.shape), live)
        return ids, (ids != live).any(-1, keepdim=True)
