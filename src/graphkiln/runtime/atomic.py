"""Writing a file so that readers see all of it or none."""

import contextlib
import os
from pathlib import Path


def write_atomically(path: Path, *parts: bytes | memoryview, durable: bool) -> None:
    """Replaces `path` by a rename. `durable` waits for the disk, so a power cut cannot tear it."""
    staging = path.parent / f".graphkiln-{os.urandom(8).hex()}.tmp"
    try:
        with staging.open("xb") as file:
            file.writelines(parts)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        staging.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            staging.unlink()
        raise
