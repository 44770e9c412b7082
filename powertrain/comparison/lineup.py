"""Turns what the user has asked for into rows, each with its engine or the reason that it has none."""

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

_ALL, _CHOOSER = "all", "auto"


def read_variants(engines: str | Sequence[str]) -> list[Variant]:
    """Checks the names, before the script has run."""
    texts = split_outside_brackets(engines, ",") if isinstance(engines, str) else list(engines)
    for text in (text for text in texts if not isinstance(text, str)):
        raise ConfigError(f"An engine to compare is written as text, such as 'ddp:4:compile=true', not {text!r}.")
    variants = [Variant.parse(text) for text in texts if text.strip()]
    if not variants:
        raise ConfigError("Name the engines to compare, such as de,ddp,fsdp, or all.")
    if any(variant.name != _ALL and check_name(variant.name) == _CHOOSER for variant in variants):
        raise ConfigError("The engine 'auto' is a comparison itself. Name the engines to compare, or all.")
    return variants


def line_up(
    variants: list[Variant], counts: Sequence[int], scripted: Any, shared: dict[str, Any]
) -> dict[Row, Engine | None]:
    missing = {row["name"]: row["reason"] for row in list_engines() if row["name"] != _CHOOSER}
    named = {variant.name for variant in variants}
    lineup: dict[Row, Engine | None] = {}

    def add(variant: Variant, is_named: bool) -> None:
        row, engine = Row(variant, str(variant)), None
        try:
            if reason := missing[check_name(variant.name)]:
                raise Failure("unavailable", f"It {reason}")
            engine = build(variant, counts[0] if counts else None)
            if not is_named and engine.precision == "bf16" and not has_native_bf16(engine.device):
                raise Failure("skipped", "This CPU has no native bf16, which can take hours. Name it to run it.")
        except Failure as failure:
            row.failure = failure
        if engine and not row.failure and counts and "nproc" not in variant.options and engine.runtime.uses_nproc:
            if len(counts) > 1:
                for count in counts:
                    add(variant.but(nproc=count), is_named)
                return
            row.variant = variant.but(nproc=counts[0])
        elif engine and not engine.runtime.uses_nproc:
            engine = engine.replace(nproc=None)
        lineup[row] = None if row.failure else engine

    def build(variant: Variant, nproc: int | None) -> Engine:
        try:
            return choose_engine(
                scripted, variant.name, **{**shared, **({"nproc": nproc} if nproc else {}), **variant.options}
            )
        except (UnsupportedError, ConfigError) as error:
            if isinstance(error, ConfigError) and any(repr(key) in str(error) for key in variant.options):
                raise
            raise Failure("refused", str(error)) from error

    for variant in variants:
        for name in [name for name in missing if name not in named] if variant.name == _ALL else [variant.name]:
            add(Variant(name, variant.options, variant.micro_batch_size), is_named=variant.name != _ALL)
    seen: collections.Counter[str] = collections.Counter()
    for row in lineup:
        seen[row.label] += 1
        row.label += f" ({seen[row.label]})" * (seen[row.label] > 1)
    return lineup
