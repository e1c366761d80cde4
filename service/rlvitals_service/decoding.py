"""Turning the bytes of a user's file into text."""

import math
import re

import charset_normalizer

# Left to choose among all the encodings that it knows, the library misreads short files.
# Latin-1 stands in for Windows-1252 where a file holds one of the five bytes that it leaves out.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252", "latin_1"]
# A UTF-16 surrogate pair or a UTF-8 sequence that ends the file, whether whole or not.
_LAST_CHARACTER = re.compile(rb"([\xd8-\xdb].{0,3}|[\xc2-\xf4][\x80-\xbf]{0,2})\Z", re.DOTALL)
_CONTROL_CHARACTERS = bytes(set(range(32)) - set(b"\t\n\r"))


class DecodingError(ValueError):
    """The encoding is unknown, or is not the file's. The caller adds the cure."""


def decode(data: bytes, encoding: str | None = None) -> str:
    """The text without its byte-order mark. A last character that was cut off becomes U+FFFD."""
    encoding = encoding or detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if error.end < len(error.object):
            line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
            raise DecodingError(f"line {line} is not valid {encoding}.") from None
        text = data.decode(encoding, "replace")
    except (LookupError, ValueError):
        raise DecodingError(f"{encoding!r} is not a known text encoding.") from None
    return text.removeprefix("\ufeff")


def detect_encoding(data: bytes) -> str:
    """Python's name for the encoding: UTF-8, UTF-16 or Windows-1252."""
    matches = charset_normalizer.from_bytes(
        _whole_characters(data),
        cp_isolation=_ENCODINGS,
        threshold=math.inf,  # Colour codes and progress bars would count as signs of binary data.
        preemptive_behaviour=False,
        language_threshold=math.inf,  # Names and numbers are in no language.
    )
    # It groups readings by their hash, which UTF-16 text can share with its bytes as Latin-1.
    readings = [reading for match in matches for reading in (match, *match.submatch)]
    return max(readings, key=_ascii_share).encoding


def _whole_characters(data: bytes) -> bytes:
    """The library rules out UTF-8 or UTF-16 for a file that was cut inside its last character."""
    whole = data[:-4] + _LAST_CHARACTER.sub(b"", data[-4:])
    # An even length suits UTF-16. Ending in a NUL also keeps the library from stopping at a
    # reading that looks like flawless Chinese, as a short file does when taken for UTF-16.
    return whole + b"\0" * (2 + len(whole) % 2)


def _ascii_share(reading: charset_normalizer.CharsetMatch) -> tuple[float, int]:
    """Ranks the library's readings of a log, table or config file, which is mostly ASCII.

    Its own `best()` ranks them as prose, and takes `step,µs` in Windows-1252 for UTF-16.
    """
    text = str(reading).rstrip("\0")
    count = len(text.encode("ascii", "ignore").translate(None, _CONTROL_CHARACTERS))
    return count / (len(text) or 1), -_ENCODINGS.index(reading.encoding)
