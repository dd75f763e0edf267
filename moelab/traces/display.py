"""What the plots, the widgets and the explorer share in showing a trace."""

import unicodedata

import torch
from torch import Tensor

PAGE = 200  # tokens shown at once
_LONGEST = 80  # characters shown of a token or a label
_KEPT = "\n\t\u200c\u200d"  # Persian and joined emoji need the last two

# Searched for the largest least distance (CIEDE2000 and Oklab) among colours that carry black or white text:
# first 8 light ones, then 32 in all, then 64. No formula round the hue circle keeps so many apart.
_PALETTE = (
    "#9696ff #e1e169 #ff7887 #00f0d2 #ffc3ff #00b4d2 #d2963c #5ab45a "
    "#5a2d96 #4b4b00 #ff5ab4 #87ff87 #0078b4 #960000 #ffa587 #007800 "
    "#785ad2 #d2004b #ffe1c3 #4b7869 #004ba5 #96005a #b4f0ff #b487b4 "
    "#005a69 #c34b00 #693c3c #b4b4d2 #b43ca5 #875a00 #87a596 #785a78 "
    "#ff87ff #ffc378 #00b496 #873c00 #c378f0 #e1b41e #5ad2d2 #5a5a3c "
    "#3c69e1 #f0782d #00e196 #f0e1ff #870087 #00693c #96d24b #4b96ff "
    "#c33c78 #f0c3c3 #697800 #5ac3ff #4b4b78 #ff96c3 #a5a500 #a5e1c3 "
    "#a55a5a #c3a5f0 #a5965a #d2f0b4 #b4d2ff #c3a596 #c3c396 #c38778 "
)


def expert_colors(num_experts: int) -> list[str]:
    """One "#rrggbb" for each expert. It depends on the id alone, and repeats after 64."""
    palette = _PALETTE.split()
    return [palette[expert % len(palette)] for expert in range(num_experts)]


def relative_load(counts: Tensor) -> Tensor:
    """[...,E] counts over their mean, so that 1 is an even share. NaN for a row with no tokens."""
    return counts / counts.double().mean(-1, keepdim=True)


def top_experts(ids: Tensor, weights: Tensor | None) -> Tensor:
    """[...,K] -> [...]: the expert with the largest weight, or else the first one; -1 if there is none."""
    rank = (ids >= 0).float() if weights is None else weights.nan_to_num().where(ids >= 0, -torch.inf)
    return ids.gather(-1, rank.argmax(-1, keepdim=True))[..., 0]


def printable(text: str) -> str:
    """Shortened, with control characters spelt out so that they cannot hide or reorder their neighbours."""
    text = text if len(text) <= _LONGEST else text[:_LONGEST] + "…"
    if text.isprintable():
        return text
    hidden = ("Cc", "Cf", "Cs")
    return "".join(
        ascii(c)[1:-1] if c not in _KEPT and unicodedata.category(c) in hidden else c for c in text
    )
