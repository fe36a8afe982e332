from types import SimpleNamespace

from fairray.cli import progress


def logged(capsys, monkeypatch, total, done, advances):
    """`advances` are (second, units)."""
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(progress, "time", clock)
    now = 0
    with progress.shown_progress() as listener, listener.stage("Encoding", total, done) as advance:
        for now, units in advances:  # noqa: B007 (the clock reads it)
            advance(units)
    return capsys.readouterr().err.strip().splitlines()


def test_a_piped_log_has_the_rate_and_the_time_left_without_the_wait_at_the_start(capsys, monkeypatch):
    assert logged(capsys, monkeypatch, 200_000, 1000, [(100, 128), (110, 128), (140, 384)]) == [
        "Encoding: 1,000 of 200,000",
        "Encoding: 1,128 of 200,000",
        "Encoding: 1,640 of 200,000, 12.8 a second, 4 h 18 min left",
    ]


def test_slow_units_are_given_by_their_time(capsys, monkeypatch):
    lines = logged(capsys, monkeypatch, 10, 0, [(200, 1), (380, 1)])
    assert lines[-1] == "Encoding: 2 of 10, one in 3 min, 24 min left"
