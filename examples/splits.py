"""Opens the train and validation splits that --data names, through the `datasets` library."""

from __future__ import annotations

import csv
import re
from collections.abc import Collection
from pathlib import Path

import datasets

import powertrain as pt

VALIDATION_NAMES = ("validation", "valid", "val", "dev", "test")
TEXT = {"keep_default_na": False, "na_values": [""], "encoding": "utf-8-sig"}  # "null" can be a sentence
READERS = {
    ".parquet": ("parquet", {}),
    ".jsonl": ("json", {}),
    ".csv": ("csv", TEXT),
    ".tsv": ("csv", {**TEXT, "sep": "\t", "quoting": csv.QUOTE_NONE}),  # GLUE's quotes are plain text
}


def load_splits(source: str, inputs: tuple[str, ...]) -> dict[str, datasets.Dataset]:
    """The splits of a folder, or of a hub's NAME or NAME:CONFIG, with the columns "input" and "label".

    ``inputs`` lists the names that the input's column may have.
    """
    return {key: _tidy(split, inputs, f"{source} ({key})") for key, split in open_splits(source).items()}


def open_splits(source: str, config: str | None = None) -> dict[str, datasets.Dataset]:
    """The splits "train" and "valid" as they are, and "valid_mismatched", where there is one."""
    datasets.disable_progress_bars()
    folder = Path(source).expanduser()
    found = _read_folder(folder) if folder.is_dir() else _read_hub(source, config)
    names = _validation_names(found)
    if "train" not in found or not names:
        raise pt.ConfigError(f"{source} needs a train split and one of {VALIDATION_NAMES}; it has {list(found)}.")
    return {key: found[name] for key, name in zip(("train", "valid", "valid_mismatched"), ["train", *names])}


def _validation_names(found: Collection[str]) -> list[str]:
    kinds = ([name] if name in found else [f"{name}_matched", f"{name}_mismatched"] for name in VALIDATION_NAMES)
    return next(([name for name in names if name in found] for names in kinds if names[0] in found), [])


def _read_hub(source: str, config: str | None) -> dict[str, datasets.Dataset]:
    if source.startswith((".", "/", "~")) or Path(source).exists():
        raise pt.ConfigError(f"--data {source} is not a folder. Name the folder that holds the train and dev files.")
    try:
        return datasets.load_dataset(*[*source.split(":", 1), *filter(None, [config])][:2])
    except (OSError, ValueError) as error:
        raise pt.ConfigError(f"--data {source} is neither a folder nor a dataset on the hub: {error}") from None


def _read_folder(folder: Path) -> dict[str, datasets.Dataset]:
    files = {path.stem.lower(): path for path in sorted(folder.iterdir()) if path.suffix.lower() in READERS}
    wanted = ["train", *_validation_names(files)]
    try:
        if "train" not in files:  # image folders and sharded files, in the library's own layouts
            return datasets.load_dataset(str(folder))
        return {name: _read_file(files[name]) for name in wanted}
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise pt.ConfigError(f"Cannot read the data in {folder}: {error.__cause__ or error}") from None


def _read_file(path: Path) -> datasets.Dataset:
    builder, options = READERS[path.suffix.lower()]
    if "quoting" in options:
        with path.open(encoding="utf-8-sig") as file:
            if file.read(1) == '"':  # a writer that quotes the column names quotes the text too
                options = {**options, "quoting": csv.QUOTE_MINIMAL}
    return datasets.load_dataset(builder, data_files=str(path), split="train", **options)


def _tidy(split: datasets.Dataset, inputs: tuple[str, ...], where: str) -> datasets.Dataset:
    columns = {name.strip().lower(): name for name in split.column_names}
    found = next((columns[name] for name in inputs if name in columns), None)
    if found is None or "label" not in columns:
        raise pt.ConfigError(
            f"{where} needs columns {inputs[0]!r} and 'label', named in its first line, not {split.column_names}."
        )
    split = split.select_columns([found, columns["label"]]).rename_columns({found: "input", columns["label"]: "label"})
    labels, is_blank = (
        split.data.column("label").to_pylist(),
        split.data.column("input").is_null().to_pylist(),
    )
    rows = [row for row, label in enumerate(labels) if not (is_blank[row] and label is None)]
    for row in rows:
        label = labels[row]
        if is_blank[row] or not re.fullmatch(r"[0-9]+(\.0)?", str(label)):
            fault = "no input" if is_blank[row] else f"the label {label!r}"
            raise pt.ConfigError(
                f"Row {row + 1} of {where} has {fault}. Each needs an input and a class number from 0."
            )
    if rows and str(split[rows[-1]]["input"]).strip().lower() in ("total", "sum"):
        raise pt.ConfigError(f"The last row of {where} is a total, not a sample. Delete it.")
    return split.select(rows).cast_column("label", datasets.Value("int64"))
