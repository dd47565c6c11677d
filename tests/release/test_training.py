"""Training and decoding give what the release gave. If one fails, mend the code, not the record."""

import pytest

from tests.release import cases

RECORDED = cases.read(cases.HERE / "curves.json")


@pytest.mark.parametrize("name", RECORDED)
def test_a_loss_curve_is_that_of_the_release(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    measured = cases.curve(name)
    for column, values in RECORDED[name].items():
        assert measured[column] == pytest.approx(values, rel=2e-4, abs=1e-6), column


def test_greedy_and_beam_output_are_those_of_the_release():
    assert cases.outputs() == cases.read(cases.HERE / "outputs.json")
