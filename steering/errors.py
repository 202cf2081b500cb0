class SteeringError(ValueError):
    """A user's mistake. The message is one line: the cause, then the mend."""


class NoRecords(SteeringError):
    """A file is well formed, and lists nothing."""


class SteeringWarning(UserWarning):
    """The result stands, but is unlikely to be what the user wanted."""
