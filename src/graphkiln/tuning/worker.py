"""Runs a function in a child process, so that a crash or a hang costs only that call.

The child is a fork. It thus has the imported model whatever that came from, and passes may use up
its copy of the graph.
"""

import contextlib
import ctypes
import faulthandler
import gc
import os
import pickle
import resource
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Generic, NoReturn, Self, TypeVar

from graphkiln.errors import GraphkilnError
from graphkiln.host import unbind_thread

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
        _end_with_parent()
        if os.getppid() != parent:
            os._exit(0)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.disable()
        warnings.simplefilter("ignore")
        # Collecting would touch, and so copy, every page of the parent's objects.
        gc.freeze()
        unbind_thread()
        pipe.send(_outcome(function))
    finally:
        os._exit(0)


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _outcome(function: Callable[[], T]) -> T | WorkerError:
    try:
        return function()
    except WorkerError as error:
        return error
    except Exception as error:
        refusal = error if isinstance(error, GraphkilnError) else None
        return WorkerError(f"failed ({type(error).__name__}: {error})", refusal)


def afresh(function: Callable[[], T], descriptors: Sequence[int]) -> T:
    """Run a function that can be pickled in a new interpreter, which inherits these files.

    A fork cannot use a GPU if its parent has.
    """
    child = subprocess.run(
        [sys.executable, "-P", "-c", f"import {__name__} as worker; worker._serve_afresh()"],
        input=pickle.dumps(function),
        stdout=subprocess.PIPE,
        pass_fds=descriptors,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    if child.returncode:
        raise WorkerError("crashed")
    outcome: T | WorkerError = pickle.loads(child.stdout)
    if isinstance(outcome, WorkerError):
        raise outcome
    return outcome


def _serve_afresh() -> None:
    _end_with_parent()
    pickle.dump(_outcome(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
