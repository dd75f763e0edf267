"""Reading a block's routing as it runs. Nothing here waits for the device, and torch.compile can trace it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from moelab._compat import in_backward
from moelab.experts.arguments import check_routing
from moelab.hf.blocks import Block, experts_inputs
from moelab.hf.hooks import Hooks
from moelab.layer import MoE, Router
from moelab.reference.routers import selection_scores
from moelab.routing import Routing

TOP_K = (torch.topk, Tensor.topk)
MASKED_FILL = (torch.masked_fill, Tensor.masked_fill)
ADD = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__)
_SOFTMAX = (torch.softmax, Tensor.softmax, torch.nn.functional.softmax)


class Reading(NamedTuple):
    """One layer's routing of N tokens, on the layer's device."""

    shape: tuple[int, ...]  # the layer's input without its last axis
    ids: Tensor  # [N,K] integer; any outside [0,E) means "no expert"
    weights: Tensor  # [N,K]
    logits: Tensor | None  # [N,E]
    margins: Tensor | None  # [N], where a bias or groups had a say: in the scores that the router chose by


def tap(
    block: Block, report: Callable[[Block, Reading], None], hooks: Hooks, *, logits: bool, rows: bool
) -> None:
    """Until `hooks` closes, call `report` each time that the block has routed a batch.

    With `rows`, a reading has the shape of the block's input, and otherwise maybe that of its merged rows.
    """
    (_MoETap if isinstance(block.module, MoE) else _TransformersTap)(block, report, logits, rows).attach(
        hooks
    )


def margins(scores: Tensor, ids: Tensor) -> Tensor:
    """[N]: the lowest of the scores [N,E] that `ids` choose, minus the highest other. NaN if it has none."""
    scores = scores.detach().float()
    chosen = (ids[..., None] == torch.arange(scores.shape[1], device=ids.device)).any(1)
    gap = scores.where(chosen, math.inf).amin(1) - scores.masked_fill(chosen, -math.inf).amax(1)
    return gap.nan_to_num(math.nan, math.nan, math.nan)


def trace_ids(ids: Tensor, num_experts: int) -> Tensor:
    """As a trace holds them: int16, with -1 for "no expert"."""
    ids = ids.long()
    return ids.where((ids >= 0) & (ids < num_experts), -1).short()


def rerunning() -> bool:
    """Gradient checkpointing runs layers again during the backward pass."""
    return not torch.compiler.is_compiling() and in_backward()


class _Tap:
    def __init__(
        self, block: Block, report: Callable[[Block, Reading], None], logits: bool, rows: bool
    ) -> None:
        self.block, self.report, self.keep_logits, self.rows = block, report, logits, rows
        self.num_experts, self.is_llama4 = block.num_experts, block.is_llama4

    def send(self, shape: Any, ids: Tensor, weights: Tensor, logits: Any, margins: Tensor | None) -> None:
        logits = _rows(_detached(logits)) if self.keep_logits and logits is not None else None
        self.report(self.block, Reading(shape, _rows(ids), _rows(_detached(weights)), logits, margins))


class _MoETap(_Tap):
    logits: Tensor | None = None

    def attach(self, hooks: Hooks) -> None:
        hooks.wrap(self.block.module, "route_tokens", self._route)
        if self.keep_logits and isinstance(self.block.router, Router):
            hooks.wrap(self.block.router, "logits", self._logits)

    def _logits(self, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        # A call of our own might draw random numbers, and a checkpointed rerun would not repeat it.
        logits = original(*args, **kwargs)
        self.logits = logits.detach()
        return logits

    def _route(self, original: Callable[..., Any], x: Tensor, given: Routing | None) -> Any:
        self.logits = None
        tokens, routing = original(x, given)
        check_routing(routing, len(tokens), tokens.device)
        self.send(x.shape[:-1], routing.ids, routing.weights, self.logits, self._margins(routing.ids))
        return tokens, routing

    def _margins(self, ids: Tensor) -> Tensor | None:
        router = self.block.router
        if self.logits is None or (router.selection_bias is None and router.groups == 1):
            return None
        options = router.score, router.exact_bias(), router.groups, router.top_groups
        return margins(selection_scores(self.logits, *options), ids)


class _Choice(TorchFunctionMode):
    """Watches a router's own code for its last top-k, so that no family's formula is copied here."""

    def __init__(self) -> None:
        super().__init__()
        self.scores: Any = None  # that top-k's input
        self.ids: Any = None
        self.biased = False  # whether the scores came straight from adding a bias or masking groups
        self.shifted: Any = None  # the last result of either
        self.softmax: Any = (None, None)  # the last one's result and input
        self.logits: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in TOP_K and args:
            self.scores, self.ids, self.biased = args[0], result[1], args[0] is self.shifted
        elif func in ADD or func in MASKED_FILL:
            self.shifted = result
        elif func in _SOFTMAX and args:
            self.softmax = (result, args[0])
        return result


class _TransformersTap(_Tap):
    """Ids and weights are the experts' inputs. Logits are known by their width among the router's outputs."""

    shape: Any = None  # of the block's input, whose rows it merges before the experts see them
    choice: _Choice | None = None

    def attach(self, hooks: Hooks) -> None:
        if self.block.router is not None:
            if self.rows:
                hooks.wrap(self.block.module, "forward", self._block)
            hooks.wrap(self.block.router, "forward", self._router)
        if not self.is_llama4:
            hooks.wrap(self.block.experts, "forward", self._experts)

    def _block(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.shape = (*args, *kwargs.values())[0].shape[:-1]
        return original(*args, **kwargs)

    def _router(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        choice = _Choice()
        with choice:
            output = original(*args, **kwargs)
        if self.is_llama4:
            weights, choice.logits = output
            self._send(choice, choice.ids, weights.gather(1, choice.ids))
            return output
        # Weights are as wide as logits if K is E. They come in the middle, and logits first or last.
        for value in (output[0], output[-1]) if isinstance(output, tuple) else (output,):
            if (
                isinstance(value, Tensor)
                and value.is_floating_point()
                and value.shape[-1] == self.num_experts
            ):
                choice.logits = choice.softmax[1] if value is choice.softmax[0] else value  # as in Gemma 4
                break
        self.choice = choice
        return output

    def _experts(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _, ids, weights = experts_inputs(original, args, kwargs)
        choice, self.choice = self.choice, None
        self._send(choice or _Choice(), _rows(ids), weights)
        return original(*args, **kwargs)

    def _send(self, choice: _Choice, ids: Tensor, weights: Tensor) -> None:
        gaps = None
        wide = choice.ids is not None and choice.scores.shape[-1] > self.num_experts
        if (wide or choice.biased) and choice.ids.numel() == ids.numel():
            scores, chosen = _rows(choice.scores), _rows(choice.ids)
            if wide:
                # LongCat's zero experts and ZAYA's skip reach the experts as real ids of weight 0.
                ids = ids.masked_fill(chosen.to(ids.device) >= self.num_experts, -1)
            if choice.biased and self.keep_logits:
                gaps = margins(scores, chosen)
        whole = self.shape is not None and math.prod(self.shape) == ids.shape[0]
        self.send(self.shape if whole else ids.shape[:1], ids, weights, choice.logits, gaps)


def _rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor
