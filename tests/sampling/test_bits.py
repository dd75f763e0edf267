"""The map from random bits to token. It shows what no number of draws can."""

from math import inf, log

import pytest
import torch

from moelab.reference import philox, sampling
from tests.sampling.rows import BACKENDS, FAST_BACKENDS, KINDS, zipf

POINTS = 2**53


def token_at(backend, row, bits, **filters):
    logits, bits = row.expand(len(bits), -1), bits.to(row.device)
    if backend == "reference":
        return sampling.sample(logits, bits, **filters)[0].cpu()
    from moelab.kernels.sampling import draw

    return draw.sample(logits, bits, **filters)[0].cpu()


def first_bits(draw, tokens):
    """The lowest bits that give each token or a later one. The map never falls, so this is a bisection."""
    below = torch.full_like(tokens, -1)
    for bit in reversed(range(53)):
        below = torch.where(draw(below + 2**bit) < tokens, below + 2**bit, below)
    return below + 1


def with_rare(row, tokens, probability=1e-13):
    row[tokens] = -inf
    row[tokens] = row.logsumexp(0) + log(probability)
    return row


def assert_shares(draw, row, tokens):
    """Each token has its probability's worth of the 2**53 points, to 1%."""
    start, points = first_bits(draw, tokens), row.cpu().double().softmax(0)[tokens] * POINTS
    assert torch.equal(draw(start), tokens)
    last, beyond = start + (0.99 * points).long(), start + (1.01 * points).long()
    assert (last < POINTS).all() and torch.equal(draw(last), tokens)
    assert ((beyond >= POINTS) | (draw(beyond.clamp(max=POINTS - 1)) > tokens)).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_token_of_1e_minus_13_has_its_share(backend, device):
    row = torch.randn(2050)
    row[1000] = 12
    tokens = torch.tensor([0, 1001, 2049])  # the first, after nearly all the mass, and alone in its block
    row[2048] = -inf
    row = with_rare(row, tokens).to(device)
    assert_shares(lambda bits: token_at(backend, row, bits), row, tokens)


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize("kind", ["zipf", "flat", "constant", "sorted"])
def test_so_it_has_anywhere_in_a_long_row(kind, backend, device):
    V = 2**20 if device.type == "cuda" else 2**17
    edges = torch.tensor([0, 1, 1023, 1024, 2047, 2048, V // 2, V - 2049, V - 2, V - 1])
    tokens = torch.cat([edges, torch.randint(V, (200,))])
    row = with_rare(KINDS[kind](1, V)[0], tokens).to(device)
    assert_shares(lambda bits: token_at(backend, row, bits), row, tokens)


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize("filters", [{}, {"top_k": 2500}], ids=str)
def test_every_token_s_share_is_its_probability(filters, backend, device):
    row = torch.linspace(0, -28, 3000)[torch.randperm(3000)].to(device)
    starts = first_bits(lambda bits: token_at(backend, row, bits, **filters), torch.arange(3000))
    shares = starts.diff(append=torch.tensor([POINTS])).double() / POINTS
    expected = sampling.sampling_probs(row[None].cpu(), **filters)[0]
    torch.testing.assert_close(shares, expected, rtol=1e-5, atol=5e-16)
    assert not shares[expected == 0].any()


@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_so_it_is_where_a_long_row_keeps_few_tokens(backend, device):
    """The kernels draw these from the row's head."""
    row = torch.randn(50_000) - 40
    tokens = torch.cat([torch.tensor([0, 255, 256, 49_999]), 300 + torch.randperm(49_000)[:196]])
    row[tokens] = torch.linspace(0, -28, 200)[torch.randperm(200)]
    edges = first_bits(lambda bits: token_at(backend, row.to(device), bits, top_k=200), tokens.sort().values)
    shares = edges.diff(append=torch.tensor([POINTS])).double() / POINTS
    expected = row[tokens.sort().values].double().softmax(0)
    torch.testing.assert_close(shares, expected, rtol=1e-5, atol=5e-16)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_ends_of_a_filtered_map_are_the_first_and_last_tokens_kept(backend, device):
    row = torch.randn(9000) - 50
    row[[3, 4500, 8999]] = torch.tensor([-30.0, 0, -25])
    ids = token_at(backend, row.to(device), torch.tensor([0, POINTS // 2, POINTS - 1]), top_k=3)
    assert ids.tolist() == [3, 4500, 8999]


def test_the_check_fails_a_running_sum_in_fp32():
    tokens = torch.tensor([1001])
    row = with_rare(torch.randn(2050), tokens)
    ends = row.softmax(0).cumsum(0).double()
    with pytest.raises(AssertionError):
        assert_shares(lambda bits: torch.searchsorted(ends, bits.double() / POINTS, right=True), row, tokens)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_map_never_falls_and_its_ends_are_unmasked_tokens(backend, device):
    row = zipf(1, 6200)[0].to(device)
    row[:2100] = row[4090:] = -inf
    bits = torch.cat([torch.tensor([0, POINTS - 1]), torch.randint(POINTS, (12,))]).sort().values
    ids = token_at(backend, row, bits)
    assert (ids.diff() >= 0).all() and ids[0] == 2100 and ids[-1] == 4089


@pytest.mark.parametrize("backend", BACKENDS)
def test_bits_that_are_all_ones_do_not_choose_an_impossible_token(backend, device):
    """sglang #25106."""
    assert token_at(backend, torch.tensor([0.0, -80], device=device), torch.tensor([POINTS - 1])) == 0


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [  # Random123's known answers
        ([0, 0], [0, 0, 0, 0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([2**32 - 1] * 2, [2**32 - 1] * 4, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox_gives_the_published_words(key, counter, expected):
    assert list(map(int, philox.philox(torch.tensor(key), torch.tensor(counter)))) == expected


def test_both_backends_make_the_same_bits(device):
    kernel = pytest.importorskip("moelab.kernels.sampling.philox")
    each = torch.tensor([0, -1, 2**62 + 5], device=device)
    for seed, offset in [
        (0, 0),
        (1, 1),
        (-7, 2**40),
        (2**31, 2**63 - 1),
        (each, 3),
        (each[2], each),
        (each, each),
    ]:
        arguments = (3, seed, offset, device, range(2, 4))
        assert torch.equal(kernel.random_bits(*arguments), philox.random_bits(*arguments))
