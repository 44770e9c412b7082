"""GLUE's tasks: their columns on the hub and in GLUE's own files, their classes, and their metrics."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from scipy import stats
from sklearn import metrics
from splits import open_splits

import powertrain as pt

ACCURACY = {"accuracy": metrics.accuracy_score}
WITH_F1 = {**ACCURACY, "f1": metrics.f1_score}
CORRELATIONS = {
    "pearson": lambda labels, predicted: stats.pearsonr(labels, predicted)[0],
    "spearman": lambda labels, predicted: stats.spearmanr(labels, predicted)[0],
}
LABELS = ("label", "quality", "is_duplicate", "gold_label", "score")
ENTAILMENT = ("entailment", "not_entailment")


class Task(NamedTuple):
    texts: list[tuple[str, ...]]  # the names that each text's column may have
    metrics: dict[str, Callable[[Any, Any], float]]
    classes: tuple[str, ...] = ("0", "1")  # empty for a regression task


PAIR = [("sentence1", "#1 string"), ("sentence2", "#2 string")]
TASKS = {
    "cola": Task([("sentence",)], {"matthews": metrics.matthews_corrcoef}),
    "sst2": Task([("sentence",)], ACCURACY),
    "mrpc": Task(PAIR, WITH_F1),
    "qqp": Task([("question1",), ("question2",)], WITH_F1),
    "stsb": Task(PAIR, CORRELATIONS, ()),
    "mnli": Task(
        [("premise", "sentence1"), ("hypothesis", "sentence2")], ACCURACY, ("entailment", "neutral", "contradiction")
    ),
    "qnli": Task([("question",), ("sentence",)], ACCURACY, ENTAILMENT),
    "rte": Task(PAIR, ACCURACY, ENTAILMENT),
    "wnli": Task(PAIR, ACCURACY),
}


def load_task(name: str, source: str) -> dict[str, list[tuple[tuple[str, ...], float]]]:
    """The texts and the label of each row, by split. MNLI has a second validation set."""
    task, splits = TASKS[name], {}
    for key, split in open_splits(source, config=name).items():
        table, where = split.to_dict(), f"{source} ({key})"
        if name == "cola" and len(table) == 4 and "sentence" not in table:  # GLUE's own file has no header
            first = [str(column) for column in table]
            table = {"label": [first[1], *table[first[1]]], "sentence": [first[3], *table[first[3]]]}
        columns = {column.strip().lower(): values for column, values in table.items()}
        found = [next((columns[n] for n in names if n in columns), None) for names in (*task.texts, LABELS)]
        if any(values is None or all(value is None for value in values) for values in found):
            wanted = [names[0] for names in (*task.texts, LABELS)]
            raise pt.ConfigError(f"{where} needs the columns {wanted}, filled, for --task={name}, not {list(table)}.")
        rows = [(number, row) for number, row in enumerate(zip(*found), 1) if any(cell is not None for cell in row)]
        splits[key] = [_read_row(task, row, f"Row {number} of {where}") for number, row in rows]
    return splits


def _read_row(task: Task, row: tuple[Any, ...], where: str) -> tuple[tuple[str, ...], float]:
    *texts, label = row
    words = str(label).strip().lower()
    if all(text is None for text in texts) or str(texts[0]).strip().lower() in ("total", "sum"):
        raise pt.ConfigError(f"{where} has no text, or is a total. Delete it.")
    try:
        value = task.classes.index(words) if words in task.classes else float(words)
    except ValueError:
        value = math.nan
    if not (value in range(len(task.classes)) if task.classes else math.isfinite(value)):
        raise pt.ConfigError(f"{where} has the label {label!r}, not {' or '.join(task.classes) or 'a number'}.")
    return tuple("" if text is None else str(text) for text in texts), int(value) if task.classes else value
