"""A function that ends its process gets a verdict."""

import ctypes
import multiprocessing
import os
import signal
import sys

import pytest
import torch

from moelab._compat import interpreting
from moelab.testing import check_experts, check_routing, experts_cases
from moelab.testing.child import can_fork
from tests.testing import kernels as k

QUICK = dict(hidden=16, width=16, tokens=9, max_tokens=70, isolate=True)


@pytest.fixture(autouse=True)
def forks():
    if not can_fork(torch.device("cpu"), backward=True):
        pytest.skip("needs Linux and no GPU")
    yield
    assert not multiprocessing.active_children()


def dies_on_nan(die):
    return lambda x, *rest: die() if x.isnan().any() else k.sound(x, *rest)


@pytest.mark.parametrize(
    ("die", "how"),
    [(lambda: ctypes.string_at(0), "Segmentation fault"), (os.abort, "Abort"), (sys.exit, "exit status 0")],
)
def test_a_crash_comes_first_and_the_other_cases_still_run(die, how):
    report = check_experts(dies_on_nan(die), **QUICK, only=["plain", "*NaN rows", "gradients"])
    assert list(report.verdicts.values()) == ["pass", "crash", "pass", "not run"]
    assert repr(report).splitlines()[2].split()[:3] == ["NaN", "rows", "crash"]
    result = report["NaN rows"]
    assert how in result.detail and "Restart" not in repr(report) and result.inputs["x"].isnan().any()
    assert result.rerun(k.sound) and result.rerun(dies_on_nan(die)).verdict == "crash"


def test_a_crash_while_shrinking_is_a_crash():
    def deadly(x, *rest):
        return os.abort() if len(x) == 1 else k.hides_nan(x, *rest)

    assert check_experts(deadly, **QUICK, only="NaN rows").verdicts == {"NaN rows": "crash"}


def test_routers_and_pytest_cases_survive_too():
    report = check_routing(lambda *_: os.abort(), isolate=True, only=["plain", "ties"])
    assert report.verdicts == {"plain": "crash", "ties": "not run"}
    with pytest.raises(AssertionError, match="plain: crash"):
        experts_cases(**QUICK, only="plain")[0](lambda *_: os.abort())


@pytest.mark.parametrize("fn", [k.ignores_the_ids_stride, k.skips_zero_weights, k.needs_a_token])
def test_a_child_gives_the_same_report_and_evidence(fn):
    only = ["row strides", "gradients: zero weights", "no tokens"]
    there, here = (check_experts(fn, **QUICK | {"isolate": flag}, only=only) for flag in (True, False))
    assert repr(there) == repr(here) and not all(there.results)
    for a, b in zip(there.results, here.results, strict=True):
        assert type(a.error) is type(b.error)
        torch.testing.assert_close([a.got, a.expected, a.inputs], [b.got, b.expected, b.inputs])


def test_an_error_that_does_not_pickle_keeps_its_text_and_traceback():
    class LocalError(Exception):
        pass

    def raises(*_):
        raise LocalError("my words")

    result = check_experts(raises, **QUICK, only="plain")["plain"]
    assert "Raised LocalError: my words" in result.detail and "in raises" in result.error.__notes__[0]


def test_an_interrupt_ends_a_child_that_hangs():
    def hangs(*_):
        os.kill(os.getppid(), signal.SIGUSR1)
        signal.pause()

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            check_experts(hangs, **QUICK, only="plain")
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_parent_that_has_used_its_threads_can_fork():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        torch.ones(2**20).exp()
        assert check_experts(k.sound, isolate=True, only="plain")
    finally:
        torch.set_num_threads(threads)


def test_the_default_follows_the_interpreter_and_nothing_forks_beside_cuda(monkeypatch):
    calls = []

    def counted(*inputs):
        calls.append(1)
        return k.sound(*inputs)

    assert check_experts(counted, hidden=16, width=16, only="plain") and bool(calls) != interpreting()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert can_fork(torch.device("cpu"), False) and not can_fork(torch.device("cpu"), True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert not can_fork(torch.device("cpu"), False)
