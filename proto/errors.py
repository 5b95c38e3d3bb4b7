"""The one exception that is meant for users' eyes."""


class UserError(Exception):
    """Something the user can fix. The message names the cause and what to do; it is shown without a traceback."""
