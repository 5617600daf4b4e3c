from datetime import timedelta

import pytest

import graphkiln
from graphkiln.measurement.budget import seconds_of


def test_budgets():
    good = {300: 300, 0.5: 0.5, "90": 90, "90s": 90, " 5 MIN": 300, "1h30m": 5400, ".5m": 30}
    assert {x: seconds_of(x) for x in good} == good
    assert seconds_of(timedelta(minutes=2)) == 120
    for bad in (
        0,
        -1,
        True,
        None,
        float("nan"),
        float("inf"),
        "",
        "5 weeks",
        "1h30",
        "5ms",
        "1,5m",
    ):
        with pytest.raises(graphkiln.OptionError, match="a length of time"):
            seconds_of(bad)
