"""An answer as the page gets it: JSON, gzipped, in base64. So a user's text is never in the HTML."""

import base64
import gzip
import json
from typing import Any

import numpy as np
from torch import Tensor


def pack(answer: Any, level: int = 1) -> str:
    text = json.dumps(answer, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), level, mtime=0)).decode()


def rounded(values: Tensor, digits: int = 3) -> Any:
    """Nested lists, to so many significant digits, with None for what is not finite."""
    array: Any = values.double().numpy()
    with np.errstate(all="ignore"):
        scale = 10.0 ** (digits - 1 - np.floor(np.log10(np.abs(array)))).clip(0, 22)
        array = np.round(array * scale) / scale
    finite = np.isfinite(array)
    if not finite.all():
        array = array.astype(object)
        array[~finite] = None
    return array.tolist()
