"""The profiler's own native code. It is built when needed, and is no part of a `.kiln` file."""

import os
from pathlib import Path

from graphkiln.toolchain.libraries import CSource, baseline_objects, link_shared


def source_of(name: str, prelude: str = "") -> CSource:
    return CSource(name, prelude + (Path(__file__).parent / "native" / name).read_text("utf-8"))


def observer_library(name: str) -> bytes:
    arch = os.uname().machine
    [compiled] = baseline_objects([source_of(name)], {}, arch)
    return link_shared({name: compiled}, arch, f"graphkiln-{name}")
