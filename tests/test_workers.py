import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from graphkiln.errors import InputError
from graphkiln.workers import ForkedWorker, SpawnedWorker, WorkerError


def outcome(function, seconds=300):
    with ForkedWorker(function, seconds) as worker:
        return worker.result()


def test_a_value_comes_back_and_the_childs_changes_do_not():
    values = [1]
    assert outcome(lambda: values.append(2) or values * 10**5) == [1, 2] * 10**5
    assert values == [1]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda: ctypes.string_at(0), r"crashed \(Segmentation fault\)"),
        (os.abort, r"crashed \(Aborted\)"),
        (lambda: os._exit(3), "crashed"),
        (lambda: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_failure_is_described(function, words):
    with pytest.raises(WorkerError, match=words):
        outcome(function)


def test_a_hang_in_native_code_ends():
    with pytest.raises(WorkerError, match="hung"):
        outcome(ctypes.CDLL(None).pause, 0.1)


def test_a_refusal_keeps_its_type():
    def refuse():
        raise InputError("no")

    with pytest.raises(WorkerError) as caught:
        outcome(refuse)
    assert repr(caught.value.refusal) == "InputError('no')"


def wait_for_the_end_of(pid):
    for _ in range(6000):
        try:
            if ") Z " in Path(f"/proc/{pid}/stat").read_text():
                return
        except OSError:
            return
        time.sleep(0.01)
    pytest.fail("it still runs")


def test_leaving_ends_the_workers_own_children():
    wait_for_the_end_of(outcome(lambda: subprocess.Popen(["sleep", "1000"]).pid))


def test_a_worker_does_not_outlive_its_parent():
    wait_for_the_end_of(outcome(lambda: ForkedWorker(ctypes.CDLL(None).pause, 300)._pid))


def test_a_spawned_worker_serves_calls_until_it_crashes():
    with SpawnedWorker({**os.environ, "GREETING": "hello"}) as worker:
        assert worker.call("os:getenv", "GREETING") == "hello"
        with pytest.raises(WorkerError, match="ModuleNotFoundError"):
            worker.call("no_such_module:function")
        assert worker.call(divmod, 7, 2) == (3, 1)
        for _ in range(2):
            with pytest.raises(WorkerError, match=r"crashed \(Killed\)"):
                worker.call("signal:raise_signal", 9)


def test_the_module_search_path_may_hold_a_path_object(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    with SpawnedWorker(os.environ) as worker:
        assert worker.call(divmod, 7, 2) == (3, 1)
