"""A list that moves to disk as it grows, so that a file's values need not fit in memory."""

import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from rlvitals.errors import SetupError

_BYTES_IN_MEMORY = 2**21

_Item = TypeVar("_Item")


class SpillingList(Generic[_Item]):
    """Items can only be appended. Reading gives a copy, so a change to that is not kept."""

    def __init__(self, items: Iterable[_Item] = ()) -> None:
        # The file has no name, so nothing but this object's own pickles is ever loaded from it.
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        for item in items:
            self.append(item)

    def append(self, item: _Item) -> None:
        data, end = pickle.dumps(item, pickle.HIGHEST_PROTOCOL), self._offsets[-1]
        try:
            self._file.seek(end)
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise SetupError(
                f"Can't keep the file's values in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more room."
            ) from None
        self._offsets.append(end + len(data))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> _Item:
        index = range(len(self))[index]
        self._file.seek(self._offsets[index])
        item: _Item = pickle.loads(self._file.read(self._offsets[index + 1] - self._offsets[index]))
        return item

    def __iter__(self) -> Iterator[_Item]:
        return map(self.__getitem__, range(len(self)))
