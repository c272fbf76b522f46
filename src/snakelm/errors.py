"""The error that users are meant to read."""


class UserError(Exception):
    """A mistake that the user can mend. The message names the file, key or line, and the remedy.

    The command line prints it without a traceback.
    """


class MissingInput(UserError):
    """A run names a file that is not there."""
