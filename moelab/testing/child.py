"""Calls made in a forked child, so that a wild address ends the child and not the reader's notebook.

A fork needs no pickled function, so it serves a kernel that was defined in a cell.
"""

import contextlib
import faulthandler
import gc
import multiprocessing
import pickle
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from moelab.testing.judge import Crashed, Fault
from moelab.testing.problem import Problem

Probe = Callable[[Problem], None]


def can_fork(device: torch.device, backward: bool) -> bool:
    """CUDA does not survive a fork. Nor do autograd's threads, which it starts only where there is a GPU."""
    if sys.platform != "linux" or device.type != "cpu" or torch.cuda.is_initialized():
        return False
    return not (multiprocessing.current_process().daemon or (backward and torch.cuda.device_count()))


@contextlib.contextmanager
def in_child(probe: Probe) -> Iterator[Probe]:
    """`probe`, run by one child for as long as the block lasts. It raises `Crashed` if the child dies."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=_serve, args=(probe, theirs, ours))
    with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about threads
        child.start()

    def ask(problem: Problem) -> None:
        try:
            ours.send_bytes(pickle.dumps(problem))  # `send` would move each tensor to shared memory
            error, cause = pickle.loads(ours.recv_bytes())
        except (EOFError, ConnectionError):
            child.join()
            code = child.exitcode or 0
            how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise Crashed(f"It ended its process: {how}.") from None
        if error is not None:
            raise error from cause

    try:
        yield ask
    finally:
        child.kill()
        child.join()
        ours.close()


def _serve(probe: Probe, pipe: Any, parents_end: Any) -> None:
    import resource  # which Windows lacks

    parents_end.close()  # so that the child ends if the parent does
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # an interrupted parent kills it
    faulthandler.disable()
    gc.freeze()  # the parent's garbage is not ours to finalise
    torch.set_num_threads(1)  # OpenMP would wait for threads that the fork left behind
    with contextlib.suppress(EOFError):
        while True:
            problem = pickle.loads(pipe.recv_bytes())
            answer: tuple[Any, Any] = None, None
            try:
                probe(problem)
            except Fault as fault:
                answer = fault, fault.__cause__ and _portable(fault.__cause__)
            except Exception as error:
                answer = _portable(error), None
            sys.stdout.flush()
            pipe.send_bytes(pickle.dumps(answer))


def _portable(error: BaseException) -> BaseException:
    """A copy that pickles, with the traceback as a note."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(str(error))
    copy.add_note("".join(traceback.format_exception(error)))
    return copy
