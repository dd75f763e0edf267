"""A sound experts function and router that share no code with moelab, and broken ones, one for each fault."""

import itertools

import torch
import torch.nn.functional as F

SMALL = {"hidden": 16, "width": 32, "num_experts": 4, "tokens": 9}


def pair_outputs(x, gate_up, down, ids, silu=F.silu):
    """[T,K,H], with zeros where an id names no expert."""
    y = x.new_zeros(*ids.shape, x.shape[1])
    for e in range(len(down)):
        token, slot = (ids == e).nonzero(as_tuple=True)
        gate, up = (x[token] @ gate_up[e].T).chunk(2, dim=1)
        y[token, slot] = (silu(gate) * up) @ down[e].T
    return y


def sound(x, gate_up, down, ids, weights, silu=F.silu):
    weights = weights.where((ids >= 0) & (ids < len(down)), 0)
    return (pair_outputs(x, gate_up, down, ids, silu) * weights[..., None]).sum(dim=1).to(x.dtype)


def place_in_expert(ids):
    """[T,K]: how many earlier pairs have the same expert."""
    flat = ids.flatten()
    return (flat[:, None] == flat).tril(-1).sum(dim=1).view(ids.shape)


def as_if_packed(t):
    return t.as_strided(t.shape, torch.empty(t.shape, device="meta").stride())


def with_gradient(t, change):
    t = t.view_as(t)
    if t.requires_grad:
        t.register_hook(change)
    return t


def swaps_gate_and_up(x, gate_up, down, ids, weights):
    return sound(x, gate_up.roll(down.shape[2], dims=1), down, ids, weights)


def has_a_bad_path_for_one_token(x, gate_up, down, ids, weights):
    return sound(x, gate_up, down, ids, weights if len(x) > 1 else torch.ones_like(weights))


def has_a_bad_path_for_decoding(x, gate_up, down, ids, weights):
    return sound(x, gate_up, down, ids, weights.flip(0) if 2 < len(x) <= 8 else weights)


def has_a_workspace_of_1000_tokens(x, gate_up, down, ids, weights):
    return sound(x, gate_up, down, ids.where(torch.arange(len(x))[:, None] < 1000, -1), weights)


def keeps_ids_in_a_byte(x, gate_up, down, ids, weights):
    return sound(x, gate_up, down, ids % 256, weights)


def divides_two_exponentials(*inputs):
    return sound(*inputs, silu=lambda gate: gate * gate.exp() / (1 + gate.exp()))


def clamps_the_gate(*inputs):
    return sound(*inputs, silu=lambda gate: F.silu(gate.clamp(max=10)))


def overflows_in_the_slope(*inputs):
    return sound(*inputs, silu=lambda gate: gate / (1 + (-gate).exp()))


BUFFERS = {}


def in_a_buffer(t):
    """Autograd does not see the copy, as it would not see a kernel's."""
    buffer = BUFFERS.setdefault((t.shape, t.dtype), torch.empty(t.shape, dtype=t.dtype))
    buffer.data.copy_(t)
    return buffer


def returns_its_workspace(*inputs):
    return in_a_buffer(sound(*inputs))


def saves_into_its_workspace(x, gate_up, down, ids, weights):
    saved = in_a_buffer(pair_outputs(x, gate_up, down, ids))
    through_weights = (saved * (weights - weights.detach())[..., None]).sum(dim=1)
    return sound(x, gate_up, down, ids, weights.detach()) + through_weights


def numbers_only_the_busy_experts(x, gate_up, down, ids, weights):
    return sound(x, gate_up, down, ids.unique(return_inverse=True)[1], weights)


def runs_one_tile_of_48_rows(x, gate_up, down, ids, weights):
    return sound(x, gate_up, down, ids.where(place_in_expert(ids) < 48, -1), weights)


def drops_a_full_last_tile(x, gate_up, down, ids, weights):
    full = (ids[..., None] == ids.flatten()).sum(dim=2) % 32 == 0
    return sound(x, gate_up, down, ids.where(~full, -1), weights)


def adds_to_fresh_memory(x, *rest):
    return sound(x, *rest) + 0 * torch.empty_like(x)


def works_in_place(x, *rest):
    return x.copy_(sound(x, *rest))


def writes_past_its_input(x, *rest):
    x.as_strided((x.numel() + 1,), (1,))[-1] = 0
    return sound(x, *rest)


def combines_by_a_matrix_product(x, *rest):
    return torch.eye(len(x)) @ sound(x, *rest)


def hides_nan(x, *rest):
    return sound(x.nan_to_num(), *rest)


def masks_by_multiplying(x, gate_up, down, ids, weights):
    return sound(x, gate_up, down, ids, weights) + 0 * down.sum()


CALLS = itertools.count()


def adds_in_any_order(x, gate_up, down, ids, weights):
    terms = pair_outputs(x, gate_up, down, ids) * weights[..., None]
    return sum(terms.roll(next(CALLS), dims=1).unbind(dim=1))


def picks_its_precision_by_batch(x, gate_up, down, ids, weights):
    wide = torch.float64 if len(x) > 1 else torch.float32
    return sound(x.to(wide), gate_up.to(wide), down.to(wide), ids, weights).to(x.dtype)


def needs_k_to_be_a_power_of_two(x, gate_up, down, ids, weights):
    kept = 1 << ids.shape[1].bit_length() - 1
    return sound(x, gate_up, down, ids[:, :kept], weights[:, :kept])


def ignores_the_ids_stride(x, gate_up, down, ids, weights):
    return sound(x, gate_up, down, as_if_packed(ids), weights)


def ignores_the_strides_of_down(x, gate_up, down, ids, weights):
    return sound(x, gate_up, as_if_packed(down), ids, weights)


def ignores_the_column_stride(x, *rest):
    return sound(x.as_strided(x.shape, (x.stride(0), 1)), *rest)


def drops_the_last_columns(x, gate_up, down, ids, weights):
    return sound(x, gate_up, down * (torch.arange(down.shape[2]) < down.shape[2] // 16 * 16), ids, weights)


def counts_a_repeated_id_once(x, gate_up, down, ids, weights):
    again = (ids[:, :, None] == ids[:, None]).tril(-1).any(dim=2)
    return sound(x, gate_up, down, ids, weights * ~again)


def needs_a_token(x, gate_up, down, ids, weights):
    return sound(x, gate_up, down, ids.clamp(max=ids.max()), weights)


def reads_expert_minus_one(x, gate_up, down, ids, weights):
    before = (
        w.as_strided((len(w) + 1, *w.shape[1:]), w.stride(), w.storage_offset() - w.stride(0))
        for w in (gate_up, down)
    )
    return sound(x, *before, ids + 1, weights)


def skips_by_a_zero_weight(x, gate_up, down, ids, weights):
    return (pair_outputs(x, gate_up, down, ids) * weights[..., None]).sum(dim=1)


def narrows_ids(x, gate_up, down, ids, weights):
    return sound(x, gate_up, down, ids.int(), weights)


def halves_the_routers_gradient(x, gate_up, down, ids, weights):
    return sound(x, gate_up, down, ids, with_gradient(weights, lambda g: g / 2))


def leaves_idle_gradients_unwritten(x, gate_up, down, ids, weights):
    busy = torch.isin(torch.arange(len(down)), ids)[:, None, None]
    return sound(x, gate_up, with_gradient(down, lambda g: g.where(busy, torch.empty_like(g))), ids, weights)


def sums_one_tile_into_the_gradient(x, gate_up, down, ids, weights):
    first = place_in_expert(ids) < 32
    rest = sound(x, gate_up, down.detach(), ids.where(~first, -1), weights)
    return sound(x, gate_up, down, ids.where(first, -1), weights) + rest


def skips_zero_weights(x, gate_up, down, ids, weights):
    return sound(x, gate_up, down, ids.where(weights != 0, -1), weights)


def reuses_the_outputs_gradient(*inputs):
    return with_gradient(sound(*inputs), lambda g: (g.clone(), g.zero_())[0])


def gives_skipped_slots_a_gradient(x, gate_up, down, ids, weights):
    junk = lambda g: g.where(ids >= 0, torch.empty_like(g))  # noqa: E731
    return sound(x, gate_up, down, ids, with_gradient(weights, junk))


def top(values, k):
    return values.sort(dim=1, descending=True, stable=True).indices[:, :k]


def router(logits, k):
    ids = top(logits, k)
    return ids, logits.float().gather(1, ids).softmax(dim=1)


def forgets_to_renormalise(logits, k):
    return logits.softmax(dim=1).topk(k)


def routes_one_tile_of_32(logits, k):
    return router(logits[torch.arange(len(logits)) % 32], k)


def routes_four_rows_at_once(logits, k):
    return router(logits.flip(0) if len(logits) == 4 else logits, k)


def routes_into_its_workspace(logits, k):
    return tuple(map(in_a_buffer, router(logits, k)))


def sees_256_experts(logits, k):
    return router(logits[:, :256], k)


def zeroes_what_it_took(logits, k):
    scores = logits.softmax(dim=1)
    left, found = scores.clone(), []
    for _ in range(k):
        found.append(left.argmax(dim=1, keepdim=True))
        left.scatter_(1, found[-1], 0)
    ids = torch.cat(found, dim=1)
    return ids, logits.gather(1, ids).softmax(dim=1)


def masks_in_place(logits, k):
    ids, weights = router(logits, k)
    logits.scatter_(1, ids, -torch.inf)
    return ids, weights


def adds_weights_to_fresh_memory(logits, k):
    ids, weights = router(logits, k)
    return ids, weights + 0 * torch.empty_like(weights)


def sorts_by_id(logits, k):
    ids = top(logits, k).sort().values
    return ids, logits.gather(1, ids).softmax(dim=1)


def finds_ids_by_value(logits, k):
    best = logits.topk(k).values
    return (logits[:, None] == best[..., None]).int().argmax(dim=2), best.softmax(dim=1)


def prefers_the_higher_id(logits, k):
    ids, weights = router(logits.flip(1), k)
    return logits.shape[1] - 1 - ids, weights


def breaks_ties_by_turns(logits, k):
    return (router, prefers_the_higher_id)[next(CALLS) % 2](logits, k)


def forgets_the_maximum(logits, k):
    ids = top(logits, k)
    scores = logits.gather(1, ids).exp()
    return ids, scores / scores.sum(dim=1, keepdim=True)


def masks_what_it_took(logits, k):
    """A NaN is never equal to the maximum, so id 0 comes out again and again."""
    left, found = logits.clone(), []
    for _ in range(k):
        found.append((left == left.amax(dim=1, keepdim=True)).int().argmax(dim=1, keepdim=True))
        left.scatter_(1, found[-1], -torch.inf)
    ids = torch.cat(found, dim=1)
    return ids, logits.gather(1, ids).softmax(dim=1)


def marks_nan_with_an_id_too_large(logits, k):
    ids, weights = router(logits, k)
    return ids.where(~logits.gather(1, ids).isnan(), logits.shape[1]), weights


def ignores_the_row_stride(logits, k):
    return router(as_if_packed(logits), k)


def softmaxes_the_gradient_twice(logits, k):
    return router(with_gradient(logits, lambda g: g * logits.softmax(dim=1)), k)


def rounds_its_weights(logits, k):
    ids, weights = router(logits, k)
    return ids, weights.to(logits.dtype)


def sigmoid_router(logits, k, bias=0, *, epsilon=0.0, keep=None, masked=-torch.inf):
    """With `keep`, only the better of two groups is open."""
    scores = logits.float().sigmoid()
    value = scores + bias
    if keep:
        groups = value.unflatten(1, (2, -1))
        worth = groups.topk(2).values.sum(dim=2)
        value = groups.where(F.one_hot(worth.argmax(dim=1), 2).bool()[..., None], masked).flatten(1)
    ids = top(value, k)
    chosen = scores.gather(1, ids)
    return ids, chosen / (chosen.sum(dim=1, keepdim=True) + epsilon)
