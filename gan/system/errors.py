"""Failures that the commands report in one message, with no traceback."""


class UserError(Exception):
    """A problem that the user can fix. The message names the cause."""

    exit_code = 1


class Diverged(UserError):
    """A loss or a weight is no longer finite."""


class Interrupted(UserError):
    """A signal stopped the run, after a save."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number
