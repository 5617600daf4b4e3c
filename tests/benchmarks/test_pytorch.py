import pytest


@pytest.mark.full
@pytest.mark.parametrize(
    ("rival", "freeze"), [("inductor", False), ("inductor", True), ("baseline", False)]
)
def test_a_race_checks_and_reports_both_engines(capsys, rival, freeze):
    from benchmarks.pytorch import main

    main(rival, "one_operator", threads=1, rounds=2, round_seconds=0.01, freeze=freeze)
    report = capsys.readouterr().out
    assert all(word in report for word in ("graphkiln:", f"{rival}:", "geometric mean"))
    assert report.count("compiled in") == (2 if rival == "inductor" else 0)
