"""Telling a fault in a run's set-up from a fault in our code."""


class RunError(Exception):
    """A run cannot start or go on, for a reason that the message names."""


class ChangedInputError(RunError):
    """The output folder holds work that was done on other contents of a file."""
