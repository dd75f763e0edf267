"""`replay`: make a model use the experts of a trace, for everything that it runs inside a `with` block."""

import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moelab.hf.checkpoints import Checkpoints
from moelab.hf.hooks import Hooks
from moelab.hf.passes import Passes
from moelab.hf.steering import Steering
from moelab.hf.taps import experts_inputs, in_backward, layer_numbers
from moelab.layer import MoE, Router
from moelab.routing import Routing
from moelab.traces import RoutingTrace
from moelab.traces.trace import check_trace

_REPLAYING: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the layers inside a `replay` block


@contextmanager
def replay(model: nn.Module, trace: RoutingTrace) -> Iterator[None]:
    """Inside `with replay(model, trace):`, each token goes to the experts that it has in `trace`.

    Their weights come from the model's own router, which keeps its gradients. Tokens are matched as `record`
    numbers them: each row of each batch is the trace's next text, without its padding, and `generate` or a
    KV cache continues it. Other tokens than the trace's, or more, raise ValueError, as does a router that
    cannot be made to choose. Under gradient checkpointing, call `backward` inside the block.
    A trace without token ids is matched by position alone, so leaving a text of it half used gives a warning.

    Args:
        model: a transformers MoE model, or any module that holds `moelab.MoE` layers.
        trace: ids for each of the model's MoE layers. Its weights and logits are not used.
    """
    player = _Player(model, trace)
    with Hooks() as hooks:
        player.attach(model, hooks)
        hooks.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code skips new hooks
        yield
    for doubt in player.doubts():
        warnings.warn(doubt, stacklevel=3)


class _Player(Passes):
    def __init__(self, model: nn.Module, trace: RoutingTrace) -> None:
        super().__init__(model, "replay")
        check_trace(trace)
        if trace.ids is None or trace.text_ids is None:  # no tokens is fine: a rank may have had none
            raise ValueError(f"trace must hold each token's experts, got {trace!r}")
        self._ids, self._token_ids = trace.ids, trace.token_ids
        if trace.num_experts != self._num_experts:
            raise ValueError(f"trace must have the model's {self._num_experts} experts, got {trace!r}")
        numbers = layer_numbers(self._names)
        if sorted(numbers) != sorted(trace.layers):
            raise ValueError(
                f"trace must have the model's MoE layers {tuple(numbers)}, got {trace.layers}; "
                "RoutingTrace.from_ids(..., layers=) numbers them"
            )
        self._columns = {name: trace.layers.index(n) for name, n in zip(self._names, numbers, strict=True)}
        self._where = {name: f"layer {n}" for name, n in zip(self._names, numbers, strict=True)}
        self.checkpoints = {name: Checkpoints(where) for name, where in self._where.items()}
        self._order = trace.text_ids.argsort(stable=True)  # the trace's tokens, text after text
        self._lengths = trace.text_ids.bincount(minlength=len(trace.labels))
        self._starts = self._lengths.cumsum(0) - self._lengths
        self._used = torch.zeros_like(self._lengths)  # tokens of each text that have run
        # [B,S], each position's token in the trace or -1: in this pass, and in all of its rows so far.
        self._places = self._fed = torch.empty(0, 0, dtype=torch.int64)
        self._steering: Steering | None = None
        self._unchecked = torch.zeros_like(self._lengths, dtype=torch.bool)  # texts matched by position alone
        self._tried = self._generated_unchecked = False

    def doubts(self) -> Iterator[str]:
        """What may have made the block's results wrong, although no call could tell."""
        if not self._tried:
            yield (
                "no MoE layer of the model ran inside the replay block, so nothing was replayed. "
                "Call the model that was passed to replay: a copy of it routes freely."
            )
        if any(checkpoints.waiting for checkpoints in self.checkpoints.values()):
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

    def attach(self, model: nn.Module, hooks: Hooks) -> None:
        routers: set[Router] = set()
        for name in self._names:
            layer = model.get_submodule(name)
            if layer in _REPLAYING:
                raise ValueError(f"model's {self._where[name]} is already inside a replay block")
            _REPLAYING.add(layer)
            hooks.callback(_REPLAYING.discard, layer)
            if isinstance(layer, MoE):
                hooks.wrap(layer, "route_tokens", functools.partial(self._route, name))
                routers |= {each for each in layer.router.modules() if isinstance(each, Router)}
            else:
                block = model.get_submodule(name.rpartition(".")[0])
                hooks.wrap(block, "forward", functools.partial(self._block, name))
                hooks.before(layer, self._before_experts, with_kwargs=True)
        for router in routers:
            if type(router).select is Router.select:
                hooks.wrap(router, "select", functools.partial(self._select, router))
        self._follow(model, hooks)

    def _block(self, name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._steer(name, (*args, *kwargs.values())[0]):
            return original(*args, **kwargs)

    def _before_experts(self, experts: nn.Module, args: Any, kwargs: Any) -> None:
        if self._steering is not None:
            self._steering.check(experts_inputs(experts, args, kwargs)[1])

    def _route(self, name: str, original: Callable[..., Any], x: Tensor, given: Routing | None) -> Any:
        if not isinstance(x, Tensor) or x.ndim == 0:
            return original(x, given)  # which says what is wrong
        with self._steer(name, x) as steering:
            tokens, routing = original(x, given)
            steering.check(routing.ids)
        return tokens, routing

    def _select(self, router: Router, original: Callable[[Tensor], Routing], logits: Tensor) -> Routing:
        return original(logits) if self._steering is None else self._steering.select(router, original, logits)

    @contextmanager
    def _steer(self, name: str, x: Tensor) -> Iterator[Steering]:
        again, self._tried = in_backward(), True
        try:
            ids, forced = self.checkpoints[name].recall(x) if again else self._look_up(name, x)
            self._steering = Steering(ids, forced, self._num_experts, self._where[name])
            with self._steering:
                yield self._steering
        except BaseException:
            self._ran = {}  # a failed pass uses none of the trace
            raise
        finally:
            self._steering = None
        if not again:
            self._ran[name] = True
            if len(self._ran) == len(self._names):
                self._finish_pass(self._keep(x.shape[:-1]))

    def _look_up(self, name: str, x: Tensor) -> tuple[Tensor, Tensor]:
        """The trace's [N,K] ids for a layer's input, and [N] bool: the rows that have any."""
        if name in self._ran:
            self._check_whole_pass()
        if not self._ran:
            self._places = self._find_places(self._keep(x.shape[:-1]))
        places = self._places.flatten()
        if len(places) != x.shape[:-1].numel():
            raise ValueError(
                f"replay needs each MoE layer to route the input's {len(places)} tokens, "
                f"but {self._where[name]} got shape {list(x.shape)}"
            )
        forced = places >= 0
        ids = self._ids.new_full((len(places), self._ids.shape[2]), -1)
        ids[forced] = self._ids[places[forced], self._columns[name]]
        self.checkpoints[name].remember(x, ids, forced)
        return ids, forced

    def _find_places(self, keep: Tensor) -> Tensor:
        first, (rows, length) = self._text_of_row_0(), keep.shape
        if first + rows > len(self._lengths):
            raise ValueError(
                f"the trace has {len(self._lengths)} text(s), and this call would make it {first + rows}: "
                "each row of each batch is the next text. To start again, open a new replay block. "
                "To split a trace into texts, give RoutingTrace.from_ids text_ids."
            )
        texts = keep.nonzero()[:, 0] + first
        offsets = self._used[texts] + keep.cumsum(1)[keep] - 1
        if len(beyond := texts[offsets >= self._lengths[texts]]):
            text = int(beyond[0])
            has, got = int(self._lengths[text]), int(offsets[texts == text][-1]) + 1
            hint = ". A generation's trace has no row for its last token, so leave that one out of the input."
            raise ValueError(
                f"text {text} has {has} tokens in the trace, and the model was given {got}"
                + (hint if got == has + 1 and self._generation.unfinished is None else "")
            )
        places = torch.full(keep.shape, -1)
        places[keep] = self._order[self._starts[texts] + offsets]
        if self._call is not None and self._call.token_ids is not None and self._token_ids is not None:
            given, recorded = self._call.token_ids.cpu()[keep], self._token_ids[places[keep]]
            if len(other := ((given != recorded) & (recorded >= 0)).nonzero()):
                at = int(other[0])
                raise ValueError(
                    f"token {int(offsets[at])} of text {int(texts[at])} has id {int(recorded[at])} in the "
                    f"trace, and the model was given {int(given[at])}: replay needs the recorded tokens"
                )
        if self._generation.unfinished is not None and length > 1:
            # Without a cache, generate feeds the earlier tokens again.
            places[:, :-1] = F.pad(self._fed, (length, 0), value=-1)[:, 1 - length :]
        return places

    def _finish_pass(self, keep: Tensor) -> None:
        first, new = self._text_of_row_0(), self._places
        unchecked = keep
        if self._call is not None and self._call.token_ids is not None and self._token_ids is not None:
            unchecked = keep.clone()
            unchecked[keep] = self._token_ids[new[keep]] < 0
        self._unchecked[first : first + len(keep)] |= unchecked.any(1)
        if self._generation.unfinished is not None:
            new = new[:, -1:]
            self._generated_unchecked |= bool(unchecked.any())
        continues = first == self._first_text and first < self._texts
        self._fed = torch.cat([self._fed, new], dim=1) if continues else new
        self._used[first : first + len(keep)] += keep.sum(1)
        self._count_texts(len(keep))
        self._ran = {}
