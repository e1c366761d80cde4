"""The failures that users are told about, each with a message that names the cause and the cure."""


class SetupError(Exception):
    """A command can't do what it was asked. The message is printed without a traceback."""


class UnavailableError(Exception):
    """The sidecar can't take this now, and the same request may work later."""
