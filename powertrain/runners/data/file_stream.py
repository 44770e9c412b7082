"""A resumable data set over files whose reader has no state, such as WebDataset's."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from powertrain.errors import CheckpointError, ConfigError
from powertrain.heartbeat import beat


class FileStream(IterableDataset[Any]):
    """The samples of some files, one file after another, with a ``state_dict``.

    A resume opens none of the finished files, and reads the current one up to its position. So leave the decoding
    to the loader's ``collate_fn``. A loader's workers divide the files between them.

    Args:
        files: Paths, URLs, or anything else that ``read_file`` takes.
        read_file: Gives an iterable of one file's samples, which are the same every time.
    """

    def __init__(self, files: Iterable[Any], read_file: Callable[[Any], Iterable[Any]]) -> None:
        if isinstance(files, (str, bytes, set, frozenset)) or not isinstance(files, Iterable):
            raise ConfigError(f"FileStream takes a list of files, in a fixed order, not a {type(files).__name__}.")
        if not callable(read_file):
            raise ConfigError(f"read_file must be a function that takes a file, not {read_file!r}.")
        self.files = list(files)
        self.read_file = read_file
        self._finished_files = self._samples = 0  # the second counts within the current file
        self._name = ""  # of that file
        self._is_loaded = False

    def __iter__(self) -> Iterator[Any]:
        if not self._is_loaded:
            self._finished_files, self._samples, self._name = 0, 0, ""
        self._is_loaded = False
        worker = get_worker_info()
        return self._read(self.files if worker is None else self.files[worker.id :: worker.num_workers])

    def _read(self, files: list[Any]) -> Iterator[Any]:
        files = files[self._finished_files :]
        if self._name and [_name_of(file) for file in files[:1]] != [self._name]:
            raise CheckpointError(
                f"The FileStream stopped in {self._name}, and now has {files[0] if files else 'no file'} in its place. "
                "Give it the same files in the same order, or set restart_epoch=True (--restart-epoch)."
            )
        for file in files:
            self._name = _name_of(file)
            for count, sample in enumerate(self.read_file(file), 1):
                if count <= self._samples:
                    beat()
                    continue
                self._samples = count
                yield sample
            self._finished_files, self._samples, self._name = self._finished_files + 1, 0, ""

    def state_dict(self) -> dict[str, Any]:
        """The position after the last sample that it has given."""
        return {"finished_files": self._finished_files, "file": self._name, "samples": self._samples}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next iteration go on from ``state``."""
        self._finished_files, self._name, self._samples = state["finished_files"], state["file"], state["samples"]
        self._is_loaded = True


def _name_of(file: Any) -> str:
    """Without its folder and a URL's query, since the data may have moved. Empty for an object of another kind."""
    is_named = isinstance(file, (str, os.PathLike, int))
    return os.path.basename(str(file).partition("?")[0]) if is_named else ""
