"""Failures that gacc explains in one message, with no traceback."""

import os


class GaccError(Exception):
    """A run cannot go on, for a reason that the message gives in full."""

    status = 1


class InputError(GaccError):
    """A bad config, file or task. The message names the key or file, the valid values and the fix."""

    status = 2


class SavesFirst(GaccError):
    """An error that every rank raises between two updates, so that the run can save before it ends."""


class BadSample(InputError, SavesFirst):
    """A fault in the data that shows only when a sample is read. The run saves, and then every rank raises it."""


class Interrupted(GaccError):
    """A signal stopped a run that `gacc.launcher.train` had started. It has been saved, and can be resumed."""

    status = os.EX_TEMPFAIL


class Answered(Exception):
    """Ends a command, with status 0, whose command line only asked a question."""
