from pathlib import Path

import pytest

from pcformer.cli.main import main


@pytest.fixture(autouse=True)
def _runs(made_up_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        made_up_run(name, steps=20)


def refusal(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["report", *arguments.split()])
    return capsys.readouterr().err


def test_one_figure_is_saved_at_the_chosen_size(capsys):
    main(["report", "a", "--only", "loss", "--size", "5,3", "--y_range=-1,9", "--out", "loss.pdf"])
    assert b"/MediaBox [ 0 0 360 216 ]" in Path("loss.pdf").read_bytes()
    assert "can hold one figure" in refusal(capsys, "a --only loss,lr --out loss.pdf")


def test_the_default_page_replaces_only_its_own_kind(capsys):
    Path("report.html").write_text("my own report")
    assert "did not write report.html" in refusal(capsys, "a b --only lr")
    assert Path("report.html").read_text() == "my own report"
    Path("report.html").unlink()
    for name in "lr", "beta":
        main(["report", "a", "b", "--only", name])
    assert "Beta, the weight" in Path("report.html").read_text()


def test_figures_replace_only_their_own_files(capsys):
    Path("figures").mkdir()
    Path("figures/loss.csv").write_text("mine")
    assert "change --figures" in refusal(capsys, "a --only lr,loss --figures figures")
    assert [path.name for path in Path("figures").iterdir()] == ["loss.csv"]
    assert not Path("a/report.html").exists()
    for _ in range(2):
        main(["report", "a", "--only", "lr", "--figures", "figures", "--format", "pdf"])
    assert Path("figures/loss.csv").read_text() == "mine"
