"""Files that moelab 0.1.0 saved. Every later version must open them, so never write them again."""

from pathlib import Path

import pytest

from moelab import Placement

ROWS, DENSE = [[3, 0, 1, 2, 3, 1], [2, 1, 0, 0, 3, 2]], [0, 1, 2, 3, 0, 1]


@pytest.mark.parametrize(
    ("name", "layers", "table"),
    [("sglang.json", (0, 1, 2, 3), [DENSE, ROWS[0], DENSE, ROWS[1]]), ("tensorrt-llm.yaml", (1, 3), ROWS)],
)
def test_a_stored_placement_opens_whole(name, layers, table):
    placement = Placement.load(Path(__file__).with_name("stored") / name, ranks=2)
    assert (placement.num_experts, placement.layers, placement.table.tolist()) == (4, layers, table)
