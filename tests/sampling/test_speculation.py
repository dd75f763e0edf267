from math import nan

import pytest
import torch
from scipy import stats

import moelab
from tests.sampling.rows import BACKENDS, FAST_BACKENDS

backends = pytest.mark.parametrize("backend", BACKENDS)
V, ROWS = 4, 60_000


def reply_fit(backend, device, greedy_draft=False, lie=1.0):
    """Two Markov chains as the models. The p-value that a reply's first three tokens follow the target's."""
    target, draft = torch.randn(2, V, V, device=device).softmax(-1)
    reply = torch.zeros(ROWS, 10, dtype=torch.int64, device=device)
    length, rows = torch.ones(ROWS, dtype=torch.int64, device=device), torch.arange(ROWS, device=device)
    for step in range(3):
        tokens = [reply[rows, length - 1]]
        for position in range(2):  # the first has the same seed and offset as the verification
            options = {"temperature": 0 if greedy_draft else lie, "seed": 7, "offset": 2 * step + position}
            tokens.append(moelab.sample(draft[tokens[-1]].log(), backend=backend, **options))
        tokens = torch.stack(tokens, 1)
        draft_probs = None if greedy_draft else draft[tokens[:, :2]]
        out = moelab.verify_draft(
            tokens[:, 1:], draft_probs, target[tokens], seed=7, offset=2 * step, backend=backend
        )
        reply.scatter_(1, length[:, None] + torch.arange(3, device=device), out.ids)
        length += out.accepted + 1
    counts = (reply[:, 1] * V * V + reply[:, 2] * V + reply[:, 3]).bincount(minlength=V**3).cpu()
    expected = torch.einsum("a,ab,bc->abc", target[0], target, target).flatten().double().cpu()
    return stats.chisquare(counts, expected / expected.sum() * ROWS).pvalue


@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_replies_follow_the_target_unless_the_draft_s_probabilities_are_wrong(backend, device):
    assert reply_fit(backend, device) > 1e-3
    assert reply_fit(backend, device, greedy_draft=True) > 1e-3
    assert reply_fit(backend, device, lie=1.1) < 1e-6


def test_the_acceptance_rate_is_the_distributions_overlap():
    target, draft = torch.randn(2, 1, 1, 20).softmax(-1)
    ids = moelab.sample(draft[0].log().expand(ROWS, -1))[:, None]
    out = moelab.verify_draft(ids, draft.expand(ROWS, 1, -1), target.expand(ROWS, 2, -1))
    assert stats.binomtest(int(out.accepted.sum()), ROWS, float(target.minimum(draft).sum())).pvalue > 1e-3


@backends
def test_a_greedy_target_keeps_the_matching_prefix(backend, device):
    target = torch.eye(5, device=device)[[1, 2, 3, 4]].repeat(5, 1, 1)
    target[3, 2:] = nan  # beyond a short draft
    drafts = torch.tensor([[1, 2, 3], [1, 0, 3], [0, 2, 3], [1, -1, -1], [-1, -1, -1]], device=device)
    ids, accepted = moelab.verify_draft(drafts, None, target, backend=backend)
    assert accepted.tolist() == [3, 1, 0, 1, 0]
    assert ids.tolist() == [[1, 2, 3, 4], [1, 2, -1, -1], [1, -1, -1, -1], [1, 2, -1, -1], [1, -1, -1, -1]]


@backends
@pytest.mark.parametrize(("B", "N"), [(0, 2), (2, 0), (3, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_draft_from_the_target_itself_always_stands(B, N, dtype, backend, device):
    probs, drafts = torch.randn(B, N + 1, 9, device=device).softmax(-1).to(dtype), torch.randint(9, (B, N))
    ids, accepted = moelab.verify_draft(drafts.int().to(device), probs[:, :N], probs, backend=backend)
    assert ids.shape == (B, N + 1) and (accepted == N).all() and (ids[:, N] >= 0).all()
    assert torch.equal(ids[:, :N].cpu(), drafts)


@backends
def test_a_row_with_its_own_seed_ignores_its_batch_and_its_backend(backend, device):
    probs, drafts, seed = torch.randn(4, 5, 50).softmax(-1), torch.randint(50, (4, 2)), torch.arange(4)
    inputs = (drafts, probs[:, :2], probs[:, 2:])
    flipped = [t.flip(0).to(device) for t in (*inputs, seed)]
    out = moelab.verify_draft(*flipped[:3], seed=flipped[3], backend=backend)
    assert torch.equal(out.ids.flip(0).cpu(), moelab.verify_draft(*inputs, seed=seed).ids)


@backends
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("draft_ids", [0, 2], r"draft_ids must be in \[0, 2\)"),
        ("draft_ids", [-1, 0], "no token after a -1"),
        ("draft_probs", [[0.5, 0.5], [0, 1]], "above 0 at the drafted token"),
        ("draft_probs", [[0.5, 0.5], [0.5, 0.3]], "draft_probs must be at least 0 and sum to 1"),
        ("target_probs", [[0.5, 0.5], [nan, 1], [0.5, 0.5]], "target_probs must be at least 0"),
        ("target_probs", [[0.5, 0.5], [2, -1], [0.5, 0.5]], "target_probs must be at least 0"),
    ],
)
def test_an_unusable_row_is_named_or_is_all_minus_one(name, value, message, backend, device):
    inputs = {
        "draft_ids": torch.zeros(2, 2, dtype=torch.int64, device=device),
        "draft_probs": torch.full((2, 2, 2), 0.5, device=device),
        "target_probs": torch.full((2, 3, 2), 0.5, device=device),
    }
    inputs[name][1] = torch.tensor(value)
    with pytest.raises(ValueError, match=f"{message}.* row 1 breaks that at position 1"):
        moelab.verify_draft(**inputs, backend=backend)
    ids, accepted = moelab.verify_draft(**inputs, backend=backend, check=False)
    assert accepted.tolist() == [2, -1] and ids[1].tolist() == [-1] * 3


def test_the_target_needs_one_more_position_than_the_draft():
    with pytest.raises(ValueError, match=r"target_probs must have shape \[1, 3, V\]"):
        moelab.verify_draft(torch.zeros(1, 2, dtype=torch.int64), None, torch.ones(1, 2, 1))
