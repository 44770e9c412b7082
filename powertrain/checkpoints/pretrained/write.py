"""Writes one folder for ``from_pretrained``: each rank some files of weights, and then rank 0 the rest."""

from __future__ import annotations

import dataclasses
import functools
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from powertrain.checkpoints.export import write_safetensors
from powertrain.checkpoints.layout import refresh
from powertrain.checkpoints.pretrained.plan import INDEX, MODEL_FILES, FolderPlan, Group, meta_tensors, specs_of
from powertrain.checkpoints.rotation import sync
from powertrain.checkpoints.shards import Ranks, Shard
from powertrain.checkpoints.stored import StoredTensor
from powertrain.checkpoints.tensor_files import TensorSpec
from powertrain.compat.transformers import to_original_format
from powertrain.heartbeat import beat
from powertrain.paths.folders import is_remote, write_file

DRAFT = ".pretrained.new-"  # and then some digits
Weights = Mapping[str, Any]  # of StoredTensor objects or plain tensors


@dataclasses.dataclass
class FolderWriter:
    """Every rank has one, with the same plan. Only rank 0's needs the small files.

    Attributes:
        model: From ``meta_model``, for transformers' conversions.
    """

    plan: FolderPlan
    model: Any

    def write(
        self,
        folder: Path,
        open_weights: Callable[[], Weights],
        ranks: Ranks,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> str | None:
        """Every rank calls this. Returns, on all, why it has failed on any.

        Args:
            folder: Files in it that are not the model's stay.
            open_weights: May fail on a node that does not see them. Then rank 0 writes alone.
            should_stop: Is asked before each tensor, and makes the write fail.
        """
        attempt = _Attempt()
        weights: dict[str, Any] = {}
        attempt(lambda: weights.update(open_weights()))
        draft = ranks.broadcast_object(attempt(lambda: _begin(folder, self.plan)) if ranks.rank == 0 else None)
        if draft is None:
            return ranks.broadcast_object(attempt.failure)
        try:
            is_shared = not ranks.any_of([not attempt(lambda: _is_visible(draft))])[0]
            attempt.failure = None

            def write_weights(name: str) -> None:
                _write_weights(draft / name, self.plan.weight_files[name], weights, self.model, should_stop)

            for name in self._own_files(ranks.rank, ranks.size if is_shared else 1):
                attempt(functools.partial(write_weights, name))
            attempt.failure = next(filter(None, ranks.gather_object(attempt.failure)), None)
            if ranks.rank == 0:
                attempt(lambda: self._finish(draft, folder, write_weights))
            return ranks.broadcast_object(attempt.failure)
        finally:
            if ranks.rank == 0 and not is_remote(draft):
                shutil.rmtree(draft, ignore_errors=True)

    def _own_files(self, rank: int, size: int) -> list[str]:
        names = [name for name in self.plan.weight_files if name != self.plan.last_file]
        return [name for number, name in enumerate(names) if number % size == rank]

    def _finish(self, draft: Path, folder: Path, write_weights: Callable[[str], None]) -> None:
        plan = self.plan
        names = sorted([*plan.weight_files, *plan.small_files], key=lambda name: name == plan.last_file)
        for name in names:
            if name in plan.small_files:
                _write_bytes(draft / name, plan.small_files[name])
            elif name == plan.last_file:
                write_weights(name)
        if not is_remote(folder):
            _put_in_place(draft, folder, names)
        if MODEL_FILES.fullmatch(plan.last_file):  # an adapter leaves its base model's files alone
            for path in list(folder.iterdir()):
                if MODEL_FILES.fullmatch(path.name) and path.name not in names:
                    path.unlink()


class _Attempt:
    """Calls functions until one fails. The other ranks are waiting for this one, so the error is only noted."""

    failure: str | None = None

    def __call__(self, action: Callable[[], Any]) -> Any:
        try:
            return None if self.failure else action()
        except Exception as error:
            self.failure = f"{type(error).__name__}: {error}".rstrip(".")
            return None


def _begin(folder: Path, plan: FolderPlan) -> Path:
    """Where the files are written. Object storage has no rename, so there that is the folder itself."""
    is_in_bucket: bool = is_remote(folder)
    if is_in_bucket:
        if plan.last_file == INDEX:
            (folder / INDEX).unlink()  # an earlier one would point to old and new shards at once
        return folder
    home = (folder if folder.exists() else folder.parent).absolute()
    draft = home / f"{DRAFT}{uuid.uuid4().hex[:8]}"
    draft.mkdir(parents=True)
    return draft


def _is_visible(draft: Path) -> bool:
    if is_remote(draft):
        return True
    for parent in reversed(draft.parents):
        refresh(parent)
    return draft.is_dir()


def _put_in_place(draft: Path, folder: Path, names: list[str]) -> None:
    if not folder.exists():
        sync(draft)
        draft.rename(folder)
        return
    (folder / names[-1]).unlink(missing_ok=True)  # so that a kill leaves no mixture of two models that would open
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(folder / name)
    sync(folder)


def _write_bytes(path: Path, content: bytes) -> None:
    write_file(path, lambda stream: stream.write(content))
    if not is_remote(path):
        sync(path)


def _write_weights(
    path: Path, groups: list[Group], weights: Weights, model: Any, should_stop: Callable[[], bool]
) -> None:
    group_of = {target.key: group for group in groups for target in group.targets}
    waiting: dict[str, torch.Tensor] = {}  # the rest of the latest group

    def read(key: str) -> torch.Tensor:
        if should_stop():
            raise InterruptedError("the run is stopping")
        beat()
        if key not in waiting:
            waiting.clear()
            waiting.update(_values(group_of[key], weights, model))
        return waiting.pop(key)

    write_safetensors(path, meta_tensors(target for group in groups for target in group.targets), read)
    if not is_remote(path):
        sync(path)


def _values(group: Group, weights: Weights, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    values = {source.key: _read(source, weights) for source in group.sources}
    if not group.is_converted:
        return zip((target.key for target in group.targets), values.values())
    converted = to_original_format(model, values)
    assert set(specs_of(converted)) == set(group.targets), "The values convert otherwise than their shapes did."
    return iter(converted.items())


def _read(spec: TensorSpec, weights: Weights) -> torch.Tensor:
    """On the host, and cast as it is read."""
    value = weights.get(spec.key)
    if tuple(getattr(value, "shape", (-1,))) != spec.shape:
        raise ValueError(f"it lacks {spec.key} of the shape {spec.shape}, which the model had when the run started")
    if not isinstance(value, StoredTensor):
        return weights[spec.key].detach().to("cpu", spec.dtype)
    tensor = torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
    value.read_into(Shard.of_all(tensor))
    return tensor
