"""The failure that both packages tell users about."""


class SetupError(Exception):
    """A command or a `Client` can't do what it was asked. The message names the cause and cure."""
