import io

from rich.console import Console

from pcformer.training.displays import ProgressBar


def test_the_live_bar_shows_every_figure_in_80_columns():
    display, terminal = ProgressBar(0, 1000), Console(file=io.StringIO(), width=80)
    row = {"step": 400, "train/task_loss": 4.1234, "train/free_energy": 0.5, "beta": 0.15, "tokens_per_second": 12345}
    display.show(row, seconds_per_step=0.1)
    terminal.print(display.bar.get_renderable())
    [line] = terminal.file.getvalue().splitlines()
    assert line.split()[0] == "400/1000"
    assert line.rstrip().endswith("loss 4.123  F 0.500  beta 0.15  12,345 tok/s  0:01:00 left")
