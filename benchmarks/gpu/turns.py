"""Lets processes compile side by side, and then measure with the machine to themselves."""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def sharing(lock: Path) -> Iterator[Callable[[], None]]:
    """Gives a function that waits until all others wait too or have left, and keeps them so."""
    with lock.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield lambda: fcntl.flock(file, fcntl.LOCK_EX)
