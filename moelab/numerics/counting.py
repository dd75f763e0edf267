"""How often a sampler draws each token, found by counting its random words, with no random draws.

A row is given as R runs: `logits` [R], and `counts` [R], the number of neighbours that share each logit.
Each function returns the probability of every run, in float64.

In a race, a token's *hazard* at a score is -log P(it scores no higher). Tokens are independent, so hazards
add: the winning score is at most s with probability exp(-the sum of all hazards at s).
"""

import functools
import math
from collections.abc import Callable, Iterator

import numpy
import torch
from torch import Tensor

from moelab.numerics.exhibits import Race, RunningSum
from moelab.reference import inverse_cdf, sampling_probs

_CERTAIN = 1000.0  # stands for the infinite hazard below a token's lowest score
_EXACT_LEVELS = 32  # with more distinct logits than this, a 32- or 64-bit race interpolates
_LEVELS_PER_NAT = 8
_REACH = 64  # no noise lifts a token over the runner-up from this far below it
_CHUNK = 2**19
_NEAR = 14  # bits: rounding seldom takes a count further than half of this range from the ideal one


def count(holds: Callable[[Tensor], Tensor], size: int, bits: int, stride: int = 1) -> Tensor:
    """For each of `size` questions, for how many integers in [0, 2**bits) the answer is yes.

    `holds` maps integers [size,N] to answers, and each must be yes up to some point and no from there on.
    One call settles `stride` bits of the result.
    """
    found = torch.zeros(size, 1, dtype=torch.int64)
    for low in reversed(range(0, bits, stride)):
        # The last call tries one integer more, since the bits alone stop one short of 2**bits.
        tries = torch.arange(2**low - 1, 2 ** min(low + stride, bits) - (low > 0), 2**low)
        yes = holds(found + tries)
        found.add_(yes if len(tries) == 1 else yes.sum(1, keepdim=True), alpha=2**low)
    return found[:, 0]


def count_near(holds: Callable[[Tensor], Tensor], guesses: Tensor, bits: int, stride: int = 1) -> Tensor:
    """`count`, in fewer calls if each answer is close to its guess, given as a fraction of the 2**bits."""
    near = min(_NEAR, bits)
    last = 2**bits - 2**near
    first = ((guesses * 2**bits).long() - 2**near // 2).clamp(0, last)
    found = count(lambda tries: holds(first[:, None] + tries), len(first), near, stride)
    missed = ((found == 0) & (first > 0)) | ((found == 2**near) & (first < last))
    return count(holds, len(first), bits, stride) if missed.any() else first + found


def running_sum(sampler: RunningSum, logits: Tensor, counts: Tensor) -> Tensor:
    sums = sampler.sums(logits.repeat_interleave(counts)[None])
    guesses = sums[0, counts.cumsum(0) - 1].double() / sums[0, -1]
    return _intervals(lambda words: sampler.pick(sums, words[None])[0], counts, guesses, 32)


def ours(logits: Tensor, counts: Tensor) -> Tensor:
    """`moelab.sample`, through the map from bits to token that its reference backend draws with."""
    probs = sampling_probs(logits.repeat_interleave(counts)[None])
    sums = (probs[0, counts.cumsum(0) - 1] * counts).cumsum(0)
    return _intervals(lambda words: inverse_cdf(probs, words), counts, sums / sums[-1], 53)


def _intervals(pick: Callable[[Tensor], Tensor], counts: Tensor, guesses: Tensor, bits: int) -> Tensor:
    """For a sampler whose token never falls as its one word rises: the words up to the end of each run."""
    ends = counts.cumsum(0)[:, None]
    stride = 7 if len(ends) <= 16 else 1
    words = count_near(lambda tries: pick(tries.flatten()).view_as(tries) < ends, guesses, bits, stride)
    return words.diff(prepend=words.new_zeros(1)).double() / 2**bits


def race(sampler: Race, logits: Tensor, counts: Tensor) -> Tensor:
    if sampler.dtype.itemsize == 2:
        return _enumerate(sampler, logits, counts)
    levels, level = logits.unique(return_inverse=True)
    if len(levels) > _EXACT_LEVELS:
        return _interpolate(sampler, logits, counts)
    each, nobody = _integrate(sampler, levels, level.bincount(counts.double()))
    probs = each[level] * counts
    probs[0] += nobody
    return probs


def _hazard(words: Tensor, bits: int) -> Tensor:
    """From the number of words that score higher."""
    return (-torch.log1p(-words.double() / 2**bits)).clamp(max=_CERTAIN)


def _higher(hazards: Tensor) -> Tensor:
    """For each entry, the sum of those after it."""
    return torch.cat([hazards[1:].flip(0).cumsum(0).flip(0), hazards.new_zeros(1)])


def _integrate(sampler: Race, levels: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The probability of one token at each of the ascending `levels`, and that every score is -inf.

    The scores are cut into cells, and the words that land each level in each cell are counted exactly.
    A cell's wins are shared out by hazard, which for ideal Gumbel noise is exact however wide the cell.
    Where the noise is coarse, a score has a cell to itself.
    """
    weights, bits = sampler.weigh(levels, counts), sampler.bits
    per_octave = 8 if len(levels) <= _EXACT_LEVELS else 2
    marks = 2 ** (torch.arange(-bits * per_octave, 4 * per_octave + 1).double() / per_octave)
    ranks = (-torch.expm1(-marks) * 2**bits).long().clamp(1, 2**bits) - 1
    noise = sampler.noise(sampler.word(ranks))
    best = sampler.score(weights, noise[0])
    edges = torch.cat([sampler.score(weights[-2:, None], noise).flatten(), best])
    lowest = edges.new_full((1,), -math.inf)
    edges = torch.cat([lowest, edges, edges.nextafter(lowest)]).unique()

    level, edge = (best[:, None] > edges).nonzero(as_tuple=True)
    mine, bar = weights[level, None], edges[edge, None]
    unit = sampler.score(mine, noise[bits * per_octave]).double()  # the score whose hazard is 1
    ideal = (unit / bar.clamp(min=0) if sampler.divides else (unit - bar).exp())[:, 0]  # Gumbel's hazard
    words = count_near(
        lambda rank: sampler.score(mine, sampler.noise(sampler.word(rank))) > bar, -torch.expm1(-ideal), bits
    )
    hazards = torch.zeros(len(levels), len(edges), dtype=torch.float64)
    hazards[level, edge] = _hazard(words, bits)
    cells = -hazards.diff(dim=1)
    total = counts @ cells
    wins = torch.exp(-_higher(total)) * -torch.expm1(-total)
    return cells @ (wins / total).nan_to_num(0), torch.exp(-total.sum())


def _interpolate(sampler: Race, logits: Tensor, counts: Tensor) -> Tensor:
    """Pool logits that are close, keeping each pool's mass, and interpolate the log-probability."""
    z = logits.double()
    top, second = z.unique()[-2:].flip(0)
    depth = (second - z).clamp(max=_REACH)
    near = depth < _REACH
    pools = (depth[near] * _LEVELS_PER_NAT).ceil().masked_fill(z[near] == top, -1)
    pools[z[near] == z[near].min()] = _REACH * _LEVELS_PER_NAT + 1  # so that no token lies past the ends
    keys, pool = (-pools).unique(return_inverse=True)
    sizes = pool.bincount(counts[near].double())
    levels = second + (pool.bincount(counts[near] * (-depth[near].clamp(min=0)).exp()) / sizes).log()
    levels = levels.masked_fill(keys == 1, top).to(torch.promote_types(logits.dtype, sampler.dtype))
    each, _ = _integrate(sampler, levels, sizes)
    logs = numpy.interp(z[near].numpy(), levels.numpy(), each.clamp(min=1e-300).log().numpy())
    probs = torch.zeros_like(z).masked_scatter(near, torch.from_numpy(logs).exp()) * counts
    probs[probs < 1e-100] = 0
    return probs / probs.sum()


@functools.cache
def _atoms(sampler: Race) -> tuple[Tensor, Tensor]:
    """Every finite value of a 16-bit noise, highest first, and the hazard that it adds."""
    values = torch.arange(-(2**15), 2**15).short().view(sampler.dtype)
    values = values[values.isfinite()].unique().flip(0)[:, None]
    words = count(lambda rank: sampler.noise(sampler.word(rank)) >= values, len(values), sampler.bits)
    hazards = _hazard(words, sampler.bits).diff(prepend=torch.zeros(1).double())
    return values[hazards > 0, 0], hazards[hazards > 0]


def _key(scores: Tensor) -> Tensor:
    """An integer in [0, 2**16) that orders as a 16-bit float does."""
    bits = scores.view(torch.int16).long()
    return torch.where(bits < 0, -(bits & 0x7FFF), bits) + 2**15


def _enumerate(sampler: Race, logits: Tensor, counts: Tensor) -> Tensor:
    """A 16-bit race, score by score. Ties are common, and a token must beat those before it outright."""
    noise, hazard = _atoms(sampler)
    weights = sampler.weigh(logits)
    # If the best n runs all fall short of a score less than once in e**50, so does the winner.
    best = weights.topk(min(2**14, len(weights))).values
    needed = (50 / hazard.cumsum(0)).ceil().clamp(max=len(best) + 1).long()
    floor = (torch.cat([best, best.new_full((1,), -math.inf)])[needed - 1] + noise).max()
    runs = ((weights > -math.inf) & (weights + noise[0] >= floor)).nonzero()[:, 0]
    levels, level = weights[runs].unique(return_inverse=True)
    sizes = counts[runs].double()
    tokens = torch.zeros(len(levels)).double().index_add(0, level, sizes)

    def scores() -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Some levels, the keys of their scores down to the floor, and those scores' hazards."""
        for start in range(0, len(levels), 128):
            part = slice(start, start + 128)
            high = levels[part][-1] + noise >= floor
            yield part, _key(levels[part, None] + noise[high]), hazard[high]

    total = torch.zeros(2**16).double()
    for part, keys, hazards in scores():
        total.index_add_(0, keys.flatten(), (tokens[part, None] * hazards).flatten())
    ceiling = torch.exp(-_higher(total))  # the probability that no token scores higher
    possible = ceiling * total > 1e-20
    ceiling = ceiling[possible]
    column = torch.where(possible, possible.cumsum(0) - 1, len(ceiling))
    # Large and mostly never written. numpy, unlike torch, does not pay to clear such memory.
    table = torch.from_numpy(numpy.zeros((len(levels), len(ceiling) + 1)))
    for part, keys, hazards in scores():
        table[part].scatter_add_(1, column[keys], hazards.expand_as(keys))

    probs, width = torch.zeros(len(logits)).double(), max(1, _CHUNK // len(runs))
    for block, top in zip(table[:, :-1].split(width, 1), ceiling.split(width), strict=True):
        active = (block.sum(1) > 0)[level].nonzero()[:, 0]
        mine = block[level[active]] * sizes[active, None]
        probs[runs[active]] += (torch.exp(mine - mine.cumsum(0)) * -torch.expm1(-mine)) @ top
    probs[0] += torch.exp(-total.sum())  # every score is -inf, and argmax takes the first, masked or not
    return probs
