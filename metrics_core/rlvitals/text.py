"""Showing other people's text."""


def plain(text: object) -> str:
    """One line, without the control characters that would command a terminal or forge a log."""
    return "".join(char if char.isprintable() else " " for char in str(text))
