import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs/layer.md").read_text(encoding="utf-8")


def test_the_layer_page_s_examples_run_and_its_state_is_the_layer_s():
    scope = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        if "from_pretrained" not in example:
            exec(example, scope)
    assert type(scope["layer"].backend).__name__ == "OnePairAtATime"
    assert all(f"`{key}`" in PAGE for key in scope["layer"].state_dict())
