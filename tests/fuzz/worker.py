"""A child process that serves many calls, so that a crash or a hang is a finding like any other."""

import faulthandler
import gc
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

from tests.fuzz import sanitizer
from tests.fuzz.trial import Finding

# Counted in polls, so that the time for which both processes were suspended is not.
_PATIENCE_SECONDS = 120
_ROOT = Path(__file__).parents[2]


class Worker:
    def __init__(self, sanitize=False):
        self._sanitize, self._process = sanitize, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._process:
            self._stop()

    def call(self, function, *arguments, patience=_PATIENCE_SECONDS):
        """What the function returns or raises in the child, or a Finding if the child is lost."""
        if not self._process:
            self._start()
        self._connection.send((function, arguments))
        if not any(self._connection.poll(1) for _ in range(patience)):
            self._process.terminate()
            return Finding("hang", self._stop())
        try:
            result = self._connection.recv()
        except EOFError:
            return Finding("crash", self._stop())
        if isinstance(result, Exception):
            raise result
        return result

    def _start(self):
        self._connection, other = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        variables = sanitizer.environment() if self._sanitize else {}
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-m",
                __name__,
                str(other.fileno()),
                *(["sanitize"] if self._sanitize else []),
            ],
            cwd=_ROOT,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", **variables},
            stderr=self._log,
            pass_fds=[other.fileno()],
        )
        other.close()

    def _stop(self):
        """Gives the child's last words."""
        self._connection.close()
        status, self._process = self._process.wait(), None
        with self._log as log:
            log.seek(0)
            lines = log.read().decode(errors="replace").splitlines()
        return "\n".join([f"status {status}", *lines[:16]])


def _serve(connection):
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            result = function(*arguments)
        except Exception as error:
            error.add_note(traceback.format_exc())
            result = error
        connection.send(result)


if __name__ == "__main__":
    if sys.argv[2:]:
        del os.environ["LD_PRELOAD"]
        sanitizer.install()
    else:
        faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)
    gc.freeze()
    _serve(Connection(int(sys.argv[1])))
