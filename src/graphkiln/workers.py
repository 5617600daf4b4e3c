"""Worker processes, in which a crash or a hang costs only one call."""

import contextlib
import ctypes
import faulthandler
import gc
import os
import pkgutil
import resource
import signal
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import IO, Any, Generic, NoReturn, Self, TypeVar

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


class ForkedWorker(Generic[T]):
    """Starts one function at once, in a fork, which has a private copy of the caller's objects.

    Leaving the `with` block ends it and its own children. It also ends if the caller is killed.
    """

    def __init__(self, function: Callable[[], T], timeout: float) -> None:
        self._pipe, sending = Pipe(duplex=False)
        self._deadline = time.monotonic() + timeout
        # Ctrl-C is meant for the caller. In the child it would unwind into the caller's own code.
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
        return _receive(self._pipe, self._end)  # type: ignore[no-any-return]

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


class SpawnedWorker:
    """A new interpreter that serves calls until its `with` block is left, or its caller is killed.

    It inherits `descriptors`, and prints to `log` if there is one.
    """

    def __init__(
        self,
        environment: Mapping[str, str] = os.environ,
        descriptors: Sequence[int] = (),
        log: IO[str] | None = None,
    ) -> None:
        self._pipe, theirs = Pipe()
        program = f"from {__name__} import _serve_calls; _serve_calls({theirs.fileno()})"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", program],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno(), *descriptors],
                env={**environment, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )

    def call(self, function: Callable[..., Any] | str, *arguments: object) -> Any:
        """All is pickled. A function named as "module:name" is imported in the worker alone."""
        with contextlib.suppress(ConnectionError):  # it has crashed, as `_receive` will say
            self._pipe.send((function, arguments))
        return _receive(self._pipe, self._process.wait)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()


def _receive(pipe: Connection, wait_for_exit: Callable[[], int]) -> Any:
    try:
        outcome = pipe.recv()
    except (EOFError, OSError):
        number = -wait_for_exit()
        cause = f" ({signal.strsignal(number)})" if number > 0 else ""
        raise WorkerError(f"crashed{cause}") from None
    if isinstance(outcome, WorkerError):
        raise outcome
    return outcome


def _serve_calls(descriptor: int) -> NoReturn:
    _end_with_parent()
    pipe = Connection(descriptor)

    def next_call() -> Any:
        function, arguments = pipe.recv()
        if isinstance(function, str):
            function = pkgutil.resolve_name(function)
        return function(*arguments)

    while True:
        pipe.send(_outcome(next_call))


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
        failure = WorkerError(f"failed ({type(error).__name__}: {error})", refusal)
        failure.add_note(traceback.format_exc())
        return failure
