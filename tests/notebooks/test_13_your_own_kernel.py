import importlib.util
import os

import pytest
import torch

from moelab.testing.child import can_fork
from tests.notebooks.running import run
from tests.testing import kernels

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or not can_fork(torch.device("cpu"), backward=True),
    reason="needs Triton's interpreter, and a fork",
)
FEW = """
import functools
check_experts = functools.partial(check_experts, only=["plain", "skipped ids"])
"""


@pytest.fixture(scope="module")
def default():
    return run(13)


def test_the_fault_is_found_shrunk_and_mended(default):
    first = default["first"]
    result = first["skipped ids"]
    assert first.failed == ("skipped ids",) and repr(first).splitlines()[2].split()[2] == "fail"
    assert result.inputs["ids"].tolist() == [[-1]] and result.inputs["weights"].tolist() == [[0]]
    assert result.got.isnan().all() and not result.expected.any()
    assert "skipped ids: pass" in default.text and default.answer.startswith("Mended: pass.")
    assert (default["yours"] - default["ours"]).norm() < 1e-5 * default["ours"].norm()


def test_cells_can_be_run_again():
    run(13, FEW, BATCHES=[1, 2]).assert_cells_can_be_run_again()


def edited(old, new):
    """The notebook, with a reader's edit to one of its cells."""
    done = run(13, FEW, BATCHES=[1])
    assert old in "".join(done.cells)
    done.outputs[1:] = [done.execute(cell.replace(old, new)) for cell in done.cells[1:]]
    return done


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_a_kernel_without_its_guard_crashes_only_a_child():
    done = edited("e >= 0 and e < E", "e >= 0")
    assert "skipped ids: crash. It ended its process" in done.answer and list(done["layers"]) == ["moelab"]


def test_a_kernel_that_was_mended_early():
    done = edited("x.new_empty(", "x.new_zeros(")
    assert done["first"]["plain"] and done.answer.startswith("Mended: pass.")


def test_a_readers_function_is_timed_at_the_sizes_asked_for():
    seen = set()

    def mine(x, *rest):
        seen.add(len(x))
        return kernels.sound(x, *rest)

    sizes = dict(hidden=24, width=20, num_experts=6, top_k=3)
    done = run(13, FEW, YOURS=mine, SIZES=sizes, BATCHES=[1, 4, 16, 256, 4096])
    assert done.answer.startswith("mine: pass.") and seen >= {1, 4, 16, 256, 4096}
    assert [list(line.get_xdata()) for line in done["ax"].lines] == [[1, 4, 16, 256, 4096]] * 2


def test_a_readers_function_that_dies():
    done = run(13, FEW, YOURS=lambda *_: os.abort())
    assert "plain: crash" in done.answer and "neither plugged in nor timed" in done.text
