"""Turns the list of engines to compare into the report's rows, each with its engine or the reason that it has none."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from powertrain.comparison.rows import Row
from powertrain.compute.precision import has_native_bf16
from powertrain.engines.candidates import Variant, split_outside_brackets
from powertrain.engines.engine import Engine
from powertrain.engines.registry import check_name, list_engines
from powertrain.errors import ConfigError, UnsupportedError
from powertrain.runners.engine_choice import choose_engine
from powertrain.runners.trials.launcher import Failure


def read_variants(engines: str | Sequence[str]) -> list[Variant]:
    """Parse a list such as ``"de,ddp:4"``, and check its names. That needs no run of the script."""
    texts = split_outside_brackets(engines, ",") if isinstance(engines, str) else list(engines)
    for text in texts:
        if not isinstance(text, str):
            raise ConfigError(f"An engine to compare is written as text, such as 'ddp:4:compile=true', not {text!r}.")
    variants = [Variant.parse(text) for text in texts if text.strip()]
    if not variants:
        raise ConfigError("Name the engines to compare, such as de,ddp,fsdp, or all.")
    if any(variant.name != "all" and check_name(variant.name) == "auto" for variant in variants):
        raise ConfigError("The engine 'auto' is a comparison itself. Name the engines to compare, or all.")
    return variants


def build_engines(
    variants: list[Variant], process_counts: Sequence[int], scripted: Any, options: dict[str, Any]
) -> dict[Row, Engine | None]:
    """Expand ``all`` and the process counts, and build each engine.

    Args:
        variants: From ``read_variants``.
        process_counts: For the distributed engines whose variant names none.
        scripted: The script's own engine, or its name. Its options carry over where they apply.
        options: Options for every engine.

    Returns:
        Each row's engine; None where it cannot run, and then the row has the failure.
    """
    why_missing = {row["name"]: row["reason"] for row in list_engines() if row["name"] != "auto"}
    engines: dict[Row, Engine | None] = {}

    def add(variant: Variant, is_named: bool) -> None:
        row = Row(variant, str(variant))
        nproc = {"nproc": process_counts[0]} if process_counts else {}
        try:
            if reason := why_missing[check_name(variant.name)]:
                raise Failure("unavailable", f"It {reason}")
            engine = _build(variant, scripted, {**options, **nproc})
            if not is_named and engine.precision == "bf16" and not has_native_bf16(engine.device):
                raise Failure("skipped", "This CPU has no native bf16, which can take hours. Name it to run it.")
        except Failure as failure:
            row.failure = failure
            engines[row] = None
            return
        if not engine.runtime.uses_nproc:
            engines[row] = engine.replace(nproc=None)
        elif "nproc" in variant.options or not process_counts:
            engines[row] = engine
        elif len(process_counts) == 1:
            row.variant = variant.but(**nproc)
            engines[row] = engine
        else:
            for count in process_counts:
                add(variant.but(nproc=count), is_named)

    named = {variant.name for variant in variants}
    for variant in variants:
        if variant.name != "all":
            add(variant, is_named=True)
            continue
        for name in why_missing:
            if name not in named:
                add(Variant(name, variant.options, variant.micro_batch_size), is_named=False)
    _number_duplicates(list(engines))
    return engines


def _build(variant: Variant, scripted: Any, options: dict[str, Any]) -> Engine:
    try:
        return choose_engine(scripted, variant.name, **{**options, **variant.options})
    except (UnsupportedError, ConfigError) as error:
        if isinstance(error, ConfigError) and any(repr(key) in str(error) for key in variant.options):
            raise  # a mistake in the list itself
        raise Failure("refused", str(error)) from error


def _number_duplicates(rows: list[Row]) -> None:
    seen: collections.Counter[str] = collections.Counter()
    for row in rows:
        seen[row.label] += 1
        if seen[row.label] > 1:
            row.label += f" ({seen[row.label]})"
