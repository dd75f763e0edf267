"""Which tokens of one row a sampler's arithmetic loses or invents, by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moelab.checks import check_number, check_tensor
from moelab.host import on_host
from moelab.numerics.arguments import check_tokens
from moelab.numerics.predict import sampled_probs
from moelab.traces.table import Table, plural

_NEVER = 1e-20  # the predictions drop outcomes rarer than this, so a lost token under it counts as 0
_SHOWN = 4  # tokens of each kind in the printed table


@on_host
@dataclass(frozen=True, eq=False, repr=False)
class TokenErrors(Table):
    """Each token's `true` probability [V], and the one that sampler `name` gives it."""

    name: str
    true: Tensor
    sampled: Tensor
    tokens: Sequence[str] = ()

    @property
    def lost(self) -> Tensor:
        """The ids that are drawn less than half as often as they should be, the likeliest first."""
        ids = self.true.argsort(descending=True, stable=True)
        return ids[(self.sampled < self.true / 2)[ids]]

    @property
    def never(self) -> Tensor:
        """Those of `lost` that are not drawn at all."""
        lost = self.lost
        return lost[self.sampled[lost] == 0]

    @property
    def invented(self) -> Tensor:
        """The ids that are drawn over twice as often as they should be, the largest excess first."""
        ids = self.true.argsort(stable=True)
        ids = ids[(self.sampled > 2 * self.true)[ids]]
        # A spike gives thousands nearly the same excess. Rounded, they tie, and the least likely leads.
        return ids[(self.sampled - self.true)[ids].bfloat16().argsort(descending=True, stable=True)]

    @property
    def lost_mass(self) -> float:
        return float((self.true - self.sampled)[self.lost].sum())

    @property
    def invented_mass(self) -> float:
        return float((self.sampled - self.true)[self.invented].sum())

    def texts(self, ids: Tensor) -> list[str]:
        """Each token's text in quotes, or its id if it has none."""
        found = ((i, self.tokens[i] if i < len(self.tokens) else None) for i in ids.tolist())
        return [f"id {i}" if text is None else repr(str(text)[:40]) for i, text in found]

    def to_dict(self) -> dict[str, Any]:
        return self._columns(len(self.true))

    def _columns(self, most: int) -> dict[str, Any]:
        lost = self.lost
        groups = [ids[:most] for ids in (lost[self.sampled[lost] > 0], self.never, self.invented)]
        ids, fates = torch.cat(groups), zip(("lost", "never drawn", "invented"), groups, strict=True)
        return {
            "fate": [fate for fate, group in fates for _ in range(len(group))],
            "token": self.texts(ids),
            "id": ids.numpy(),
            "true": self.true[ids].numpy(),
            "sampled": self.sampled[ids].numpy(),
        }

    def _summary(self) -> dict[str, Any]:
        columns = self._columns(_SHOWN)
        return columns | {key: [f"{p:.2g}" for p in columns[key]] for key in ("true", "sampled")}

    def _title(self) -> str:
        lost = f"a mass of {self.lost_mass:.2g} from {plural(len(self.lost), 'token')}"
        lost += f" ({len(self.never):,} never drawn)"
        invented = f"a mass of {self.invented_mass:.2g} on {plural(len(self.invented), 'token')}"
        return (
            f"{self.name} loses {lost if self.lost_mass else 'nothing'}, "
            f"and invents {invented if self.invented_mass else 'nothing'}."
        )


@on_host
def token_errors(
    name: str, logits: Tensor, tokens: Sequence[str] | None = None, *, temperature: float = 1.0
) -> TokenErrors:
    """The tokens that sampler `name` draws under half, or over twice, as often as it should.

    Args:
        name: One of `EXHIBITS`, or "moelab" for `moelab.sample`.
        logits: [V]. They are divided by `temperature` in fp32, or in fp64 if they are fp64.
        tokens: Each id's text.
    """
    check_tensor("logits", logits, ("V",))
    check_tokens(tokens, len(logits))
    check_number("temperature", temperature, 1e-3, 1e3)
    row = logits.detach().cpu().to(torch.promote_types(logits.dtype, torch.float32)) / float(temperature)
    true, sampled = row.double().softmax(0), sampled_probs(name, row)
    sampled = sampled.masked_fill((sampled < _NEVER) & (sampled < true / 2), 0)
    return TokenErrors(name, true, sampled, () if tokens is None else tokens)
