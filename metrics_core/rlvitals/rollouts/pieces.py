"""Turning token ids into each token's text."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_LONGEST_RUN = 8
"""How many tokens may be joined to complete a character."""
_MAX_CACHED_RUNS = 2**16


class PieceDecoder:
    """Decodes on the reporter's thread, with a tokenizer or a function from ids to pieces.

    A tokenizer is copied first. While one thread uses a fast tokenizer, another that sets its
    padding or truncation fails with "Already borrowed", and that other would be the trainer's.
    """

    def __init__(self, decode: Any) -> None:
        self._function: Callable[[list[int]], Any] | None = None
        self._cache: dict[int | tuple[int, ...], str] = {}
        if getattr(decode, "__name__", None) == "decode":  # A tokenizer's method.
            decode = getattr(decode, "__self__", decode)
        if hasattr(getattr(decode, "tokenizer", None), "decode"):  # A processor.
            decode = decode.tokenizer
        self._padding = getattr(decode, "pad_token_id", None)
        if hasattr(decode, "decode") and not isinstance(decode, bytes):
            self._tokenizer = copy.deepcopy(getattr(decode, "backend_tokenizer", decode))
            # It may import on first use, which the reporter's threads must not.
            with contextlib.suppress(Exception):
                self._text([0])
        elif callable(decode):
            self._function = decode
        else:
            raise TypeError(
                f"decode is a {type(decode).__name__}. Pass a tokenizer, or a function from a "
                "list of token ids to a list with the text of each."
            )

    def pieces(self, ids: list[int]) -> list[str]:
        """Each token's text. A character of several tokens stands on the last of them."""
        if self._function:
            pieces = self._function(ids)
            if isinstance(pieces, str):
                return self._from_runs(ids)
            if len(pieces := [valid_text(str(each)) for each in pieces]) != len(ids):
                raise ValueError(f"it gave {len(pieces)} pieces for {len(ids)} ids")
            return pieces
        return self._from_runs(ids)

    def prompt(self, ids: list[int]) -> str:
        """A prompt's text, without the padding at its ends."""
        places = [place for place, each in enumerate(ids) if each != self._padding]
        return "".join(self.pieces(ids[places[0] : places[-1] + 1])) if places else ""

    def _from_runs(self, ids: list[int]) -> list[str]:
        if len(self._cache) > _MAX_CACHED_RUNS:
            self._cache.clear()
        known = self._cache.get
        pieces = [known(each) or self._run_text(each) for each in ids]
        free = 0
        for start in [place for place, piece in enumerate(pieces) if _INCOMPLETE in piece]:
            if start < free:
                continue
            for end in range(start + 2, min(start + _LONGEST_RUN, len(ids)) + 1):
                if _INCOMPLETE not in (text := self._run_text(tuple(ids[start:end]))):
                    pieces[start:end] = [""] * (end - start - 1) + [text]
                    free = end
                    break
        return pieces

    def _run_text(self, run: int | tuple[int, ...]) -> str:
        if run not in self._cache:
            ids = [run] if isinstance(run, int) else list(run)
            if min(ids) < 0:  # Such as -100, which labels hold on the environment's turns.
                return ""
            text = self._text(ids)
            if _INCOMPLETE not in text:
                # Some tokenizers drop the space before a text's first token, so take a second copy.
                text = self._text(ids + ids)[len(text) :]
            self._cache[run] = valid_text(text)
        return self._cache[run]

    def _text(self, ids: list[int]) -> str:
        if self._function:
            return str(self._function(ids))
        if hasattr(self._tokenizer, "id_to_token"):  # From `tokenizers`, which would skip them.
            return str(self._tokenizer.decode(ids, skip_special_tokens=False))
        return str(self._tokenizer.decode(ids))


def valid_text(text: str) -> str:
    """Replace lone surrogates, which JSON in UTF-8 can't hold."""
    return text if text.isascii() else text.encode(errors="replace").decode()
