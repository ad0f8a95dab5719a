"""Saying, in a run's first seconds, how long it will take."""

from __future__ import annotations

from time import monotonic

from gan.system.console import LONG_SECONDS, duration, note

MEASURING_SECONDS = 3.0


class Forecast:
    def __init__(self, last_step: int, later_runs: int) -> None:
        self.last_step, self.later_runs = last_step, later_runs
        self.start: tuple[int, float] | None = None
        self.made = False

    def after(self, step: int) -> None:
        """Timing starts after the first step, which also allocates and compiles."""
        if self.made:
            return
        now = monotonic()
        self.start = self.start or (step, now)
        steps, seconds = step - self.start[0], now - self.start[1]
        if not steps or seconds < MEASURING_SECONDS:
            return
        self.made, pace, left = True, seconds / steps, self.last_step - step
        later = pace * self.last_step * self.later_runs
        if pace * left + later >= LONG_SECONDS:
            time = duration(pace * left)
            if later:
                time += f", and the table's {self.later_runs:,} other runs {duration(later)} at that pace"
            note(
                f"At {pace:.2g} s a step, the remaining {left:,} steps will take about {time}. "
                "Ctrl-C saves and stops, and --steps sets the length."
            )
