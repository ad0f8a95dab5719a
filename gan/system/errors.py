"""Failures that the commands report in one message, with no traceback."""

from collections.abc import Sequence

MOST_LISTED = 8


class UserError(Exception):
    """A problem that the user can fix. The message names the cause."""

    exit_code = 1


class Damaged(UserError):
    """A file's content is not what was written."""


class Diverged(UserError):
    """A loss or a weight is no longer finite."""


class Interrupted(UserError):
    """A signal stopped the run, after a save."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


def listed(names: Sequence[str]) -> str:
    """Names for a message, which stays short however many there are."""
    rest = len(names) - MOST_LISTED
    return ", ".join(name[:80] for name in names[:MOST_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")
