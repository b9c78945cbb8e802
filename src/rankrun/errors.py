"""Exit statuses of our own, and the error that ends a command without a traceback."""

USAGE = 2
HANG = 124
COULD_NOT_START = 125


class UsageError(Exception):
    """Bad input. The message names the cause and the fix."""
