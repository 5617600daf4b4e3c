import pytest

from graphkiln.cli import flags
from graphkiln.options import TABLE


@pytest.mark.parametrize("command", ["compile", "run"])
def test_every_option_is_a_flag(cli, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "200")
    outcome = cli(command, "--help")
    assert outcome.status == 0
    for name in TABLE:
        assert f"--{name.replace('_', '-')}" in outcome.out


def test_shapes_and_buckets():
    shapes = flags.parse_shapes(["x=1, seq", "a=b:0=3", "scalar="])
    assert shapes == {"x": (1, "seq"), "a=b:0": (3,), "scalar": ()}
    assert flags.parse_buckets(["seq=32,128"]) == {"seq": [32, 128]}


def test_targets_may_repeat_or_share_a_flag():
    settings = flags.parse_settings({"target": ["zen3,zen4", "aarch64"]})
    assert settings == {"target": ("zen3", "zen4", "aarch64")}


@pytest.mark.parametrize(
    "arguments",
    [
        ["--shape", "1,2"],
        ["--shape", "x=1,-1"],
        ["--shape", "x=1x3x224"],
        ["--shape", "x=1,,2"],
        ["--shape", "x=1", "--shape", "x=2"],
        ["--bucket", "seq=long"],
        ["--bucket", "seq="],
        ["--threads", "0"],
        ["--threads", "two"],
        ["--thread", "2"],
    ],
)
def test_wrong_usage_exits_with_2(cli, source, arguments):
    outcome = cli("compile", source, "-o", "m.kiln", *arguments)
    assert (outcome.status, outcome.out) == (2, "")
    assert arguments[0].lstrip("-") in outcome.err
