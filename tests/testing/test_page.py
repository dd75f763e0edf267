import contextlib
import re
import unittest
from pathlib import Path

import torch

from moelab import testing

PAGE = (Path(__file__).parents[2] / "docs" / "testing.md").read_text(encoding="utf-8")


def test_the_examples_run():
    scope, passed = {}, 0
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), scope)
    for test in (scope["test_experts"], scope["test_router"]):
        for case in test.pytestmark[0].args[1]:
            with contextlib.suppress(unittest.SkipTest):
                test(case)
                passed += 1
    assert passed > 40


def test_every_name_and_case_is_described():
    cases = testing.experts_cases(backend=True, large=True)
    cases += testing.routing_cases(selection_bias=True, dtype=torch.float16)
    for name in (*testing.__all__, *(case.name for case in cases)):
        name = re.sub(r"^quantized \w+", "quantized <format>", name)
        name = re.sub(r"activation \w+", "activation <name>", name)
        assert f"`{name}`" in PAGE or f"`{name.removeprefix('gradients: ')}` †" in PAGE, name
