"""Making untrusted text safe to print."""


def plain(text: object) -> str:
    """Replace control characters with spaces: they could drive a terminal or forge a log line."""
    return "".join(char if char.isprintable() else " " for char in str(text))
