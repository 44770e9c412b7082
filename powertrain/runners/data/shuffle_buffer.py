"""A shuffle buffer whose state holds the samples that wait in it."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch.utils.data import IterableDataset

from powertrain.batches import open_container
from powertrain.checkpoints.codec import decode, encode
from powertrain.errors import CheckpointError, ConfigError
from powertrain.heartbeat import beat
from powertrain.runners.data.stream_state import copy_state, stateful_part, why_no_state
from powertrain.seeding import derive_seed
from powertrain.validation import check_value

# A checkpoint gives these back as Python's own values, which collate to the same.
_LIKE_PYTHONS = (np.int64, np.float64, np.bool_, np.str_)


class ShuffleBuffer(IterableDataset[Any]):
    """Shuffles a stream within a buffer. Its ``state_dict`` holds the buffer, so a resume loses no sample.

    The order is drawn from torch's global generator when an iteration starts.

    Args:
        dataset: An iterable of samples with ``state_dict`` and ``load_state_dict``, such as a Hugging Face stream or
            a ``FileStream``. A sample may hold tensors, arrays, numbers, text and bytes, in dicts, lists and tuples.
        size: How many samples the buffer holds. Each of a loader's workers has its own.
    """

    def __init__(self, dataset: Iterable[Any], size: int) -> None:
        self.size: int = check_value("The size of a ShuffleBuffer", size, int)
        if self.size < 1:
            raise ConfigError(f"The size of a ShuffleBuffer must be at least 1, not {size}.")
        if reason := why_no_state(dataset):
            raise ConfigError(f"ShuffleBuffer cannot save its position in a {type(dataset).__name__}: {reason}.")
        self._source = dataset
        self._is_loaded = False
        self._is_checked = False
        self._reset(seed=0)

    def _reset(self, seed: int) -> None:
        self._seed = seed
        self._drawn = 0
        self._samples: list[Any] = []
        # Each sample is encoded once, by its slot. Text is cheap to copy and to compare, which a loader does at
        # every batch, and unlike a tensor it takes no file descriptor on its way from a worker.
        self._encoded: dict[str, str] = {}
        self._changed_slots: set[int] = set()
        self._is_source_finished = False
        # Until it has given a sample, a Hugging Face stream does not report the state that it has loaded.
        self._is_source_started = False
        self._first_source_state: Any = None

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the data set."""
        if callable(set_epoch := getattr(self._source, "set_epoch", None)):
            set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        if not self._is_loaded:
            self._reset(seed=int(torch.randint(2**62, (), device="cpu")))
        self._is_loaded = False
        if self._first_source_state is not None:
            stateful_part(self._source).load_state_dict(copy_state(self._first_source_state))
        return self._shuffled(() if self._is_source_finished else self._source)

    def _shuffled(self, source: Iterable[Any]) -> Iterator[Any]:
        for sample in source:
            self._is_source_started = True
            if len(self._samples) < self.size:
                beat()
                self._changed_slots.add(len(self._samples))
                self._samples.append(sample)
            else:
                yield self._exchange(sample)
        self._is_source_finished = True
        while self._samples:
            self._changed_slots.add(len(self._samples) - 1)
            yield self._exchange(self._samples.pop())

    def _exchange(self, sample: Any) -> Any:
        """Choose among the buffer's samples and this one, which then takes the chosen one's slot."""
        slot = derive_seed(self._seed, self._drawn) % (len(self._samples) + 1)
        self._drawn += 1
        if slot < len(self._samples):
            self._changed_slots.add(slot)
            sample, self._samples[slot] = self._samples[slot], sample
        return sample

    def state_dict(self) -> dict[str, Any]:
        """The buffer and the data set's position, after the last sample that it has given."""
        for slot in self._changed_slots:
            if slot < len(self._samples):
                self._encoded[str(slot)] = self._encode(self._samples[slot])
            else:
                self._encoded.pop(str(slot), None)
        self._changed_slots.clear()
        if self._is_source_finished:
            source = None
        elif self._is_source_started:
            source = copy_state(stateful_part(self._source).state_dict())
        else:
            source = self._first_source_state
        return {
            "seed": self._seed,
            "drawn": self._drawn,
            "samples": self._encoded.copy(),
            "dataset": source,
            "is_dataset_finished": self._is_source_finished,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next iteration go on from ``state``."""
        self._reset(state["seed"])
        self._drawn = state["drawn"]
        self._encoded = dict(state["samples"])
        self._samples = [_from_text(self._encoded[str(slot)]) for slot in range(len(self._encoded))]
        self._first_source_state = state["dataset"]
        self._is_source_finished = state["is_dataset_finished"]
        self._is_loaded = True

    def _encode(self, sample: Any) -> str:
        fix = "Shuffle the raw samples, and decode or convert them in the loader's collate_fn."
        try:
            text = _to_text(sample)
        except CheckpointError as error:
            raise ConfigError(f"{error} {fix}") from None
        if not self._is_checked and (kind := _changed_type(sample, _from_text(text))):
            raise ConfigError(
                f"A ShuffleBuffer's {kind.__name__} would come back from a checkpoint as another type. {fix}"
            )
        self._is_checked = True
        return text


def _to_text(sample: Any) -> str:
    tensors: dict[str, torch.Tensor] = {}

    def store(path: str, tensor: torch.Tensor) -> str:
        name = str(len(tensors))
        tensors[name] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return name

    tree = encode(sample, store, "a ShuffleBuffer's sample")
    return json.dumps([tree, base64.b64encode(safetensors.torch.save(tensors)).decode() if tensors else ""])


def _from_text(text: str) -> Any:
    tree, data = json.loads(text)
    tensors = safetensors.torch.load(base64.b64decode(data)) if data else {}
    return decode(tree, tensors.__getitem__)


def _changed_type(sample: Any, restored: Any) -> type | None:
    if type(sample) is not type(restored) and not isinstance(sample, _LIKE_PYTHONS):
        return type(sample)
    members, restored_members = ((open_container(one) or ([], None))[0] for one in (sample, restored))
    return next(filter(None, map(_changed_type, members, restored_members)), None)
