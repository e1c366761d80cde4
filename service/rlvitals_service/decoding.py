"""Turning the bytes of a user's file into text."""

import io
import math
import re
from typing import BinaryIO

import charset_normalizer

# Left to choose among all the encodings that it knows, the library misreads short files.
# Latin-1 stands in for Windows-1252 where a file holds one of the five bytes that it leaves out.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252", "latin_1"]
_BLOCK_BYTES = 4096
_AROUND_FIRST_NON_ASCII = re.compile(rb"[\0-\x7f]*.{0,8}[\0-\x7f]*", re.DOTALL)
# A UTF-16 surrogate pair or a UTF-8 sequence that ends the sample, whether whole or not.
_LAST_CHARACTER = re.compile(rb"([\xd8-\xdb].{0,3}|[\xc2-\xf4][\x80-\xbf]{0,2})\Z", re.DOTALL)
_NUL_PENALTY = 8  # UTF-16 read byte by byte can look like ASCII, but for its NULs.


def decode(data: bytes) -> str:
    """The text without its byte-order mark. Bytes that are not valid in it become U+FFFD."""
    return data.decode(detect_encoding(io.BytesIO(data)), "replace").removeprefix("\ufeff")


def detect_encoding(file: BinaryIO) -> str:
    """Python's name for the encoding: UTF-8, UTF-16 or Windows-1252."""
    matches = charset_normalizer.from_bytes(
        _sample(file),
        cp_isolation=_ENCODINGS,
        threshold=math.inf,  # Colour codes and progress bars would count as signs of binary data.
        preemptive_behaviour=False,
        language_threshold=math.inf,  # Names and numbers are in no language.
    )
    # It groups readings by their hash, which UTF-16 text can share with its bytes as Latin-1.
    readings = [reading for match in matches for reading in (match, *match.submatch)]
    return max(readings, key=_ascii_share).encoding


def _sample(file: BinaryIO) -> bytes:
    """The first few bytes that are not ASCII, with the ASCII around them.

    One invalid byte makes the library rule out an encoding. Given a whole log, it would take UTF-8
    for Windows-1252 wherever a killed job had left half a character.
    """
    before, block = b"", file.read(_BLOCK_BYTES)
    while block.isascii() and (following := file.read(_BLOCK_BYTES)):
        before, block = block, following
    data: bytes = _AROUND_FIRST_NON_ASCII.findall(before + block + file.read(_BLOCK_BYTES))[0]
    whole = data[:-4] + _LAST_CHARACTER.sub(b"", data[-4:])
    # An even length suits UTF-16. Ending in a NUL also keeps the library from stopping at a
    # reading that looks like flawless Chinese, as a short file does when taken for UTF-16.
    return whole + b"\0" * (2 + len(whole) % 2)


def _ascii_share(reading: charset_normalizer.CharsetMatch) -> tuple[float, int]:
    """Ranks the library's readings of a log, table or config file, which is mostly ASCII.

    Its own `best()` ranks them as prose, and takes `step,µs` in Windows-1252 for UTF-16.
    """
    text = re.sub(r"\0{2,}|\0\Z", "", str(reading))  # Our padding, or a hole that a crash left.
    count = len(text.encode("ascii", "ignore")) - _NUL_PENALTY * text.count("\0")
    return count / (len(text) or 1), -_ENCODINGS.index(reading.encoding)
