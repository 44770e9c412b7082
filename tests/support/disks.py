"""Disks that are slow, full or watched, for the tensor files of checkpoints."""

import os
from unittest import mock

from powertrain.checkpoints import plan
from powertrain.checkpoints.storage import LocalStorage


def before_each_file(action):
    """A patch, under which ``action(path)`` is called before a tensor file is written."""
    write = LocalStorage.write

    def patched(storage, path, chunks):
        if path.suffix == ".safetensors":
            action(path)
        write(storage, path, chunks)

    return mock.patch.object(LocalStorage, "write", patched)


def files_of_at_most(size):
    return mock.patch.object(plan, "FILE_BYTES", size)


def run_out_of_space(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"half")
    raise OSError(28, os.strerror(28), str(path))
