import pytest


@pytest.fixture(autouse=True)
def _less_work(monkeypatch):
    """Saving figures as PDF has tests of its own, and a tiny probe would spend most of its time validating."""
    monkeypatch.setattr("pcformer.report.figures.save_figure", lambda *_: None)
    monkeypatch.setattr("pcformer.theory.probes.learner.VALIDATION_EXAMPLES", 8)
