from types import SimpleNamespace

from pcformer.report import curves, live
from pcformer.report.live import LiveReport


def test_refreshing_keeps_to_its_share_of_the_time(made_up_run, monkeypatch):
    clock = SimpleNamespace(now=0.0, drawing=0.0)

    def draw(*_, **__):
        clock.now, clock.drawing = clock.now + 2, clock.drawing + 2

    monkeypatch.setattr(live, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(LiveReport, "_draw", draw)
    report = LiveReport(made_up_run("run", steps=0))
    while clock.now < 10_000:
        clock.now += 1
        report.refresh()
    assert 0.025 < clock.drawing / clock.now < 0.031


def test_only_a_live_page_reloads_itself(made_up_run, read_page, monkeypatch):
    monkeypatch.setattr(live, "FIRST_WAIT_SECONDS", 0)
    run = made_up_run("run", steps=0, finished=False)
    report = LiveReport(run)
    report.refresh()
    assert "refresh" in read_page(run.report).attributes("meta", "http-equiv")
    report.write()
    assert "refresh" not in read_page(run.report).attributes("meta", "http-equiv")


def test_a_failure_to_draw_does_not_end_the_run(made_up_run, monkeypatch, capsys):
    monkeypatch.setattr(curves, "curves_page", lambda *_, **__: 1 / 0)
    LiveReport(made_up_run("run", steps=0)).write()
    assert "the report was not drawn (division by zero)" in capsys.readouterr().err
