"""Requests to stop a run: signals, the time limit and callbacks."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pcformer.training import distributed

SIGNAL_NAMES = "SIGINT", "SIGTERM", "SIGUSR1"
SIGNALS = [number for number in signal.Signals if number.name in SIGNAL_NAMES]

# Wrappers such as `timeout` pass on a signal that the terminal has already delivered.
ECHO_SECONDS = 1.0

BY_CALLBACK, _OUT_OF_TIME = "a callback", "train.max_time"
_REASONS = [None, BY_CALLBACK, _OUT_OF_TIME, *SIGNAL_NAMES]


class Interrupted(BaseException):
    """A signal that is obeyed at once. As with KeyboardInterrupt, no `except Exception` may swallow it."""


class StopRequests:
    """While steps run, a signal only sets a flag, and all ranks act on it after the same step."""

    def __init__(self, max_seconds: float) -> None:
        self.deadline = time.monotonic() + max_seconds
        self.signal: str | None = None
        self.reason: str | None = None
        """What the ranks last agreed on."""
        self._signalled_at = 0.0
        self._deferring = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Turn the signals into `Interrupted` for a while. Python lets only the main thread do so."""
        signals = SIGNALS if threading.current_thread() is threading.main_thread() else []
        previous = {number: signal.signal(number, self._on_signal) for number in signals}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """While there is work to save, signals wait for `agree`. Only a second Ctrl-C does not."""
        before, self._deferring = self._deferring, True
        try:
            yield
        finally:
            self._deferring = before

    def agree(self, callback_asked: bool, device: torch.device) -> None:
        """Find out why any rank wants to stop. Collective: call on all ranks."""
        late = time.monotonic() > self.deadline
        own = self.signal or (_OUT_OF_TIME if late else BY_CALLBACK if callback_asked else None)
        self.reason = _REASONS[distributed.largest(_REASONS.index(own), device)]

    def _on_signal(self, number: int, frame: object) -> None:
        name, now = signal.Signals(number).name, time.monotonic()
        if self.signal is None:
            self.signal, self._signalled_at = name, now
            if not self._deferring:
                raise Interrupted(name)
        elif name == "SIGINT" and now > self._signalled_at + ECHO_SECONDS:
            raise Interrupted(name)
