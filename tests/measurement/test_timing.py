import numpy as np

from graphkiln.measurement.timing import Ratio, interleave


def test_each_round_starts_with_the_next_timer():
    clock = iter(range(9))
    results = interleave(dict.fromkeys("abc", lambda: next(clock)), 3)
    assert results == {"a": [0, 5, 7], "b": [1, 3, 8], "c": [2, 4, 6]}


def test_spare_time_buys_rounds_until_there_are_enough():
    def rounds(enough):
        return len(interleave({0: int}, 3, seconds=600, is_enough=lambda done: done >= enough)[0])

    assert (rounds(enough=1), rounds(enough=8)) == (3, 8)


def test_noise_is_seldom_a_win_and_a_gain_mostly_is():
    draw = np.random.default_rng(0)

    def wins(ratio):
        drift = np.exp(draw.normal(0, 0.3, 15))
        old, new = (
            drift * np.exp(draw.normal(0, 0.02, (2, 15))) * (1 + (draw.random((2, 15)) < 0.1))
        )
        return Ratio.of(new * ratio, old).is_faster(2, 0.01)

    assert sum(wins(1) for _ in range(500)) < 30
    assert sum(wins(0.93) for _ in range(500)) > 470
