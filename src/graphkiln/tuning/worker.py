"""Runs a function in a child process, so that a crash or a hang costs only that call.

The child is a fork. It thus has the imported model whatever that came from, and passes may use up
its copy of the graph.
"""

import contextlib
import ctypes
import faulthandler
import gc
import os
import resource
import signal
import time
import warnings
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Generic, NoReturn, Self, TypeVar

from graphkiln.errors import GraphkilnError

T = TypeVar("T")

_TICK_SECONDS = 0.5
_PR_SET_PDEATHSIG = 1


class WorkerError(Exception):
    """The function gave no result. `refusal` is what it raised, if the user can cause that."""

    def __init__(self, reason: str, refusal: GraphkilnError | None = None) -> None:
        super().__init__(reason)
        self.refusal = refusal


class Worker(Generic[T]):
    """Starts at once. Leaving its `with` block ends it, and any compiler that it started.

    It also ends if the tuner is killed.
    """

    def __init__(self, function: Callable[[], T], most_seconds: float) -> None:
        self._pipe, sending = Pipe(duplex=False)
        self._deadline = time.monotonic() + most_seconds
        # Ctrl-C is meant for the tuner. In the child it would unwind into the tuner's own code.
        parent, mask = os.getpid(), signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            # Python warns of other threads' locks, but the child takes only those that forks reset.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                self._pid: int | None = os.fork()
            if self._pid == 0:
                _serve(function, sending, parent)
            sending.close()
            with contextlib.suppress(OSError):
                os.setpgid(self._pid, self._pid)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def result(self, tick: Callable[[], None] = lambda: None) -> T:
        """Wait for the value. `tick` is called now and then, and may raise to stop waiting."""
        while not self._pipe.poll(_TICK_SECONDS):
            tick()
            if time.monotonic() > self._deadline:
                raise WorkerError("hung")
        try:
            outcome: T | WorkerError = self._pipe.recv()
        except (EOFError, OSError):
            number = -self._end()
            cause = f" ({signal.strsignal(number)})" if number > 0 else ""
            raise WorkerError(f"crashed{cause}") from None
        if isinstance(outcome, WorkerError):
            raise outcome
        return outcome

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end()
        self._pipe.close()

    def _end(self) -> int:
        pid, self._pid = self._pid, None
        # A host that ignores SIGCHLD leaves nothing to signal or wait for.
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            if pid is not None:
                os.killpg(pid, signal.SIGKILL)
                return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return 0


def _serve(function: Callable[[], Any], pipe: Connection, parent: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(0)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.disable()
        warnings.simplefilter("ignore")
        # Collecting would touch, and so copy, every page of the parent's objects.
        gc.freeze()
        try:
            outcome = function()
        except WorkerError as error:
            outcome = error
        except Exception as error:
            refusal = error if isinstance(error, GraphkilnError) else None
            outcome = WorkerError(f"failed ({type(error).__name__}: {error})", refusal)
        pipe.send(outcome)
    finally:
        os._exit(0)
