"""Keeps a run's report.html current while it trains."""

import time

from pcformer.console import warn
from pcformer.errors import in_one_line
from pcformer.runs.folder import RunFolder

FIRST_WAIT_SECONDS = 5.0
MOST_SHARE_OF_TIME = 0.03


class LiveReport:
    """A failure to draw gives a warning, and never ends the run."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._due = time.monotonic() + FIRST_WAIT_SECONDS

    def refresh(self) -> None:
        """Draw a page that reloads itself, unless drawing would then take more than its share of the run's time."""
        if (start := time.monotonic()) >= self._due:
            self._draw(live=True)
            self._due = start + (time.monotonic() - start) / MOST_SHARE_OF_TIME

    def write(self) -> None:
        """Draw the page of a run that has ended or stopped."""
        self._draw(live=False)

    def _draw(self, live: bool) -> None:
        try:
            from pcformer.report.curves import curves_page  # Importing matplotlib takes a while.

            curves_page([self.folder], live=live).write(self.folder.report)
        except Exception as error:
            warn(f"the report was not drawn ({in_one_line(error)}). metrics.jsonl has every value.")
