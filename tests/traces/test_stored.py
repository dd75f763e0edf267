"""Files that moelab 0.1.0 saved. Every later version must open them, so never write them again."""

from math import inf
from pathlib import Path

import pytest
import torch

from moelab import load_trace

STORED = Path(__file__).with_name("stored")
FILES = {
    "version_1": {
        "num_experts": 3,
        "layers": (1, 4),
        "ids": torch.tensor([[[2, 0], [1, -1]], [[0, 1], [2, 1]], [[1, 2], [-1, -1]]], dtype=torch.int16),
        "weights": torch.tensor(
            [[[0.75, 0.25], [1, 0]], [[0.5, 0.5], [0.625, 0.375]], [[0.875, 0.125], [0, 0]]]
        ),
        "logits": torch.tensor(
            [[[0.5, -1, 2], [0, 3, -inf]], [[1, 1, -2], [-0.25, 1, 1.5]], [[-3, 4, 2], [0, 0, 0]]]
        ),
        "tokens": ("Hé", " 日本\n", ""),
        "token_ids": torch.tensor([70000, 5, -1]),
        "text_ids": torch.tensor([0, 0, 1]),
        "labels": ("prose", "<code>"),
        "step_ids": torch.tensor([7, 9, 7]),
    },
    "version_1_wide": {  # above 128 experts, ids are stored in two bytes
        "num_experts": 300,
        "layers": (0,),
        "ids": torch.tensor([[[299, 128]]], dtype=torch.int16),
        "text_ids": torch.tensor([0]),
        "labels": ("text 0",),
    },
    "version_1_counts": {
        "num_experts": 3,
        "layers": (3, 2),
        "step_counts": torch.tensor([[[3, 0, 1], [2, 2, 0]], [[0, 2**40, 5], [1, 1, 1]]]),
        "labels": (),
    },
}


@pytest.mark.parametrize("name", FILES)
def test_a_stored_trace_opens_whole(name):
    trace = load_trace(STORED / f"{name}.safetensors")
    assert {field for field, value in vars(trace).items() if value is not None} == set(FILES[name])
    for field, expected in FILES[name].items():
        if isinstance(expected, torch.Tensor):
            torch.testing.assert_close(getattr(trace, field), expected, rtol=0, atol=0)
        else:
            assert getattr(trace, field) == expected
