"""Records the results of ``evaluate_loader`` in a file of their own, since a live run may be writing the others."""

from __future__ import annotations

import datetime
import errno
import logging
import os
from collections.abc import Mapping
from pathlib import Path

from powertrain import output
from powertrain.errors import StorageError
from powertrain.loggers.csv_table import as_line, as_text
from powertrain.paths.folders import any_path, is_remote
from powertrain.runners.checkpointing.run_folder import EVALUATION_COLUMNS, is_evaluation_log
from powertrain.runners.state import WeightsOrigin

log = logging.getLogger("powertrain")


def record_evaluation(
    logdir: str | os.PathLike[str], name: str, origin: WeightsOrigin, metrics: Mapping[str, float], is_verbose: bool
) -> None:
    """Add rows to ``evaluations.csv``. It is only a log, so a failure does not cost the result."""
    if is_verbose:
        weights = [origin.checkpoint, "" if origin.step is None else f"epoch {origin.epoch}, step {origin.step}"]
        values = ", ".join(f"{metric} {value:.4g}" for metric, value in metrics.items())
        output.show(" | ".join([*filter(None, weights), f"{name}: {values}"]))
    now = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
    start = [now, as_text(name), as_text(origin.checkpoint), origin.epoch, origin.step]
    path = any_path(logdir) / "evaluations.csv"
    try:
        _append(path, "".join(as_line([*start, as_text(str(metric)), value]) for metric, value in metrics.items()))
    except (OSError, StorageError) as error:
        if getattr(error, "errno", None) not in (errno.EACCES, errno.EROFS):  # another's run may be evaluated too
            log.warning("Cannot write %s (%s), so it lacks this evaluation.", path, error)


def _append(path: Path, rows: str) -> None:
    before = path.read_bytes() if path.exists() else b""
    if before and not is_evaluation_log(before):
        raise FileExistsError("another program has written it")
    if not before:
        rows = as_line(EVALUATION_COLUMNS) + rows
    elif not before.endswith((b"\n", b"\r")):  # a spreadsheet has saved it
        rows = f"\n{rows}"
    if is_remote(path):
        path.write_bytes(before + rows.encode())
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(rows.encode())
