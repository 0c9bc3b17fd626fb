"""The progress line of a long calibration."""

import sys
import time

_QUIET_SECONDS = 5.0
_UPDATE_SECONDS = 0.5


class Progress:
    """One line on standard error, which appears only once the work has lasted a while."""

    def __init__(self) -> None:
        self._next, self._is_shown = time.monotonic() + _QUIET_SECONDS, False

    def show(self, text: str) -> None:
        if time.monotonic() >= self._next:
            print(f"\rto_int8: {text:<40}", end="", file=sys.stderr, flush=True)
            self._next, self._is_shown = time.monotonic() + _UPDATE_SECONDS, True

    def close(self) -> None:
        if self._is_shown:
            print(file=sys.stderr)
