"""`replay`: make a model use the experts of a trace, for everything that it runs inside a `with` block."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moelab.hf.blocks import Block
from moelab.hf.checkpoints import Checkpoints
from moelab.hf.hooks import Hooks
from moelab.hf.passes import Pass, Passes
from moelab.hf.steering import Steering, take_choice
from moelab.hf.taps import Reading, rerunning, tap
from moelab.host import on_host
from moelab.layer import MoE, Router
from moelab.routing import Routing
from moelab.traces import RoutingTrace
from moelab.traces.trace import check_trace


def replay(model: nn.Module, trace: RoutingTrace) -> "Replay":
    """Inside `with replay(model, trace):`, each token goes to the experts that it has in `trace`.

    Their weights come from the model's own router, which keeps its gradients. Tokens are matched as `record`
    numbers them: each row of each batch is the trace's next text, without its padding, and `generate` or a
    KV cache continues it. Other tokens than the trace's, or more, raise ValueError, as does a router that
    cannot be made to choose. Under gradient checkpointing, call `backward` inside the block.
    A trace without token ids is matched by position alone, so leaving a text of it half used gives a warning.

    Args:
        model: a transformers MoE model, or any module that holds `moelab.MoE` layers, in any wrapper.
        trace: its ids are forced. Layers that it lacks, and tokens whose ids are all -1, route freely.
            Its weights are not used: to change how much an expert counts, use `intervene`.
    """
    return Replay(model, trace)


class Replay:
    """What `replay` returns. Each block starts at the trace's first text."""

    def __init__(self, model: nn.Module, trace: RoutingTrace) -> None:
        self.model, self.trace = model, trace

    def __enter__(self) -> None:
        player = Player(self.model, self.trace)
        self._hooks, self._player = player.playing(), player

    def __exit__(self, kind: Any, *_: Any) -> None:
        self._hooks.close()
        if kind is None:
            self._player.warn()


class Player(Passes):
    @on_host
    def __init__(self, model: nn.Module, trace: RoutingTrace) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        advice = "; RoutingTrace.from_ids(..., layers=) numbers a trace's"
        super().__init__(model, "replay", check_trace(trace).layers, advice)
        if trace.ids is None or trace.text_ids is None:  # no tokens is fine: a rank may have had none
            raise ValueError(f"trace must hold each token's experts, got {trace!r}")
        if trace.num_experts != self._num_experts:
            raise ValueError(f"trace must have the model's {self._num_experts} experts, got {trace!r}")
        self._model = model
        self._ids, self._token_ids, self._layers = trace.ids, trace.token_ids, trace.layers
        self._checkpoints = {block.name: Checkpoints(f"layer {block.layer}") for block in self._blocks}
        self._order = trace.text_ids.argsort(stable=True)  # the trace's tokens, text after text
        self._rank = self._order.argsort()
        self._lengths = trace.text_ids.bincount(minlength=len(trace.labels))
        self._starts = self._lengths.cumsum(0) - self._lengths
        self._used = torch.zeros_like(self._lengths)  # tokens of each text that have run
        # [B,S], each position's token in the trace or -1: in this pass, and in all of its rows so far.
        self._places = self._fed = torch.empty(0, 0, dtype=torch.int64)
        self._steering: Steering | None = None
        self._unchecked = torch.zeros_like(self._lengths, dtype=torch.bool)  # texts matched by position alone
        self._tried = self._generated_unchecked = False

    def playing(self) -> Hooks:
        """Force the trace, from where it was left, until the result is closed."""
        with Hooks() as hooks:
            self._attach(self._model, hooks)
            return hooks.pop_all()

    def warn(self) -> None:
        for doubt in self._doubts():
            warnings.warn(doubt, stacklevel=3)

    def _doubts(self) -> Iterator[str]:
        """What may have made the block's results wrong, although no call could tell."""
        if not self._tried:
            yield (
                "no MoE layer of the model ran inside the replay block, so nothing was replayed. "
                "Call the model that was passed to replay: a copy of it routes freely."
            )
        if any(checkpoints.waiting for checkpoints in self._checkpoints.values()):
            yield (
                "a checkpointed forward pass had no backward pass inside the replay block. A later one would "
                "run the layers again with their own experts, and give wrong gradients."
            )
        if len(short := (self._unchecked & (self._used < self._lengths)).nonzero()):
            text = int(short[0])
            yield (
                f"text {text} has {int(self._lengths[text])} tokens in the trace, and the model was given "
                f"only {int(self._used[text])}, with no token ids to check them by. Unless those are its "
                "first tokens, they got other tokens' experts: look for a missing BOS token, padding in the "
                "trace, or several sequences without text_ids."
            )
        if self._generated_unchecked:
            yield (
                "generate replayed a trace that has no token ids. If it left the recorded text, the later "
                "tokens got other tokens' experts. Give the trace token_ids, or replay one forward pass."
            )

    def _attach(self, model: nn.Module, hooks: Hooks) -> None:
        routers: set[Router] = set()
        for block in self._blocks:
            take_choice(block, hooks)
            tap(block, self._check, hooks, logits=False, rows=False)
            method = "route_tokens" if isinstance(block.module, MoE) else "forward"
            hooks.wrap(block.module, method, functools.partial(self._steer, block))
            if isinstance(block.module, MoE):
                routers |= {each for each in block.router.modules() if isinstance(each, Router)}
        for router in routers:
            if type(router).select is Router.select:
                hooks.wrap(router, "select", functools.partial(self._select, router))
        self._follow(model, hooks)

    def _check(self, block: Block, reading: Reading) -> None:
        if self._steering is not None:
            self._steering.check(reading.ids)

    def _select(self, router: Router, original: Callable[[Tensor], Routing], logits: Tensor) -> Routing:
        return original(logits) if self._steering is None else self._steering.select(router, original, logits)

    def _steer(self, block: Block, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        x = (*args, *kwargs.values())[0]
        if not isinstance(x, Tensor) or x.ndim == 0:
            return original(*args, **kwargs)  # which says what is wrong
        again, self._tried = rerunning(), True
        try:
            ids = self._checkpoints[block.name].recall() if again else self._look_up(block, x.shape[:-1])
            self._steering = Steering(ids, self._num_experts, f"layer {block.layer}")
            with self._steering:
                output = original(*args, **kwargs)
        except BaseException:
            self._ran = {}  # a failed pass uses none of the trace
            raise
        finally:
            self._steering = None
        if not again:
            self._note_block(block, x.shape[:-1], None)
        return output

    @on_host
    def _look_up(self, block: Block, shape: torch.Size) -> Tensor:
        """The trace's [N,K] ids for a block's input, with -1 where it has none."""
        if not self._ran:
            self._places = self._find_places(self._current(shape))
        places = self._places.flatten()
        if len(places) != shape.numel():
            raise ValueError(
                f"replay needs each MoE layer to route the input's {len(places)} tokens, "
                f"but layer {block.layer} got {shape.numel()}"
            )
        ids = self._ids.new_full((len(places), self._ids.shape[2]), -1)
        ids[places >= 0] = self._ids[places[places >= 0], self._layers.index(block.layer)]
        self._checkpoints[block.name].remember(ids)
        return ids

    def _find_places(self, now: Pass) -> Tensor:
        if now.texts.numel() and (needed := int(now.texts.max()) + 1) > len(self._lengths):
            raise ValueError(
                f"the trace has {len(self._lengths)} text(s), and this call would make it {needed}: "
                "each row of each batch is the next text. To start again, open a new replay block. "
                "To split a trace into texts, give RoutingTrace.from_ids text_ids."
            )
        keep = now.keep.cpu()
        texts = now.texts[keep]  # ascending
        given = None if now.token_ids is None else now.token_ids.cpu()[keep]
        offsets = self._used[texts] + torch.arange(len(texts)) - torch.searchsorted(texts, texts)
        places = torch.full(keep.shape, -1)
        try:
            skipped = 0 if now.cached is None else now.cached[keep.nonzero()[:, 0]]
            places[keep] = self._match(texts, offsets + skipped, given, now.decode)
        except ValueError as error:
            # A trace that was recorded after such a cache lacks the cached tokens.
            exact = torch.equal(texts.bincount()[texts], self._lengths[texts])
            if now.cached is None or not (exact or (given is not None and self._token_ids is not None)):
                raise
            try:
                places[keep] = self._match(texts, offsets, given, now.decode)
            except ValueError:
                raise error from None
        if now.decode and (length := keep.shape[1]) > 1:
            # Without a cache, generate feeds the earlier tokens again.
            places[:, :-1] = F.pad(self._fed, (length, 0), value=-1)[:, 1 - length :]
        return places

    def _match(self, texts: Tensor, offsets: Tensor, given: Any, decode: bool) -> Tensor:
        """The trace's row for each text and offset within it."""
        if len(beyond := texts[offsets >= self._lengths[texts]]):
            text = int(beyond[0])
            has, got = int(self._lengths[text]), int(offsets[texts == text][-1]) + 1
            hint = ". A generation's trace has no row for its last token, so leave that one out of the input."
            raise ValueError(
                f"text {text} has {has} tokens in the trace, and the model was given {got}"
                + (hint if got == has + 1 and not decode else "")
            )
        rows = self._order[self._starts[texts] + offsets]
        if given is not None and self._token_ids is not None:
            recorded = self._token_ids[rows]
            if len(other := ((given != recorded) & (recorded >= 0)).nonzero()):
                at = int(other[0])
                raise ValueError(
                    f"token {int(offsets[at])} of text {int(texts[at])} has id {int(recorded[at])} in the "
                    f"trace, and the model was given {int(given[at])}: replay needs the recorded tokens"
                )
        return rows

    def _add_pass(self, done: Pass, gathered: Any) -> None:
        keep = done.keep.cpu()
        texts, rows = done.texts[keep], self._places[keep]
        unchecked = texts
        if done.token_ids is not None and self._token_ids is not None:
            unchecked = texts[self._token_ids[rows] < 0]
        self._unchecked[unchecked] = True
        self._generated_unchecked |= done.decode and len(unchecked) > 0
        self._used.scatter_reduce_(0, texts, self._rank[rows] - self._starts[texts] + 1, "amax")
        new = self._places[:, -1:] if done.decode else self._places
        self._fed = torch.cat([self._fed, new], dim=1) if torch.equal(done.texts[:, :1], self._rows) else new
