"""An engine with its options, as something to try."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from powertrain.errors import ConfigError
from powertrain.flags import parse_option


@dataclasses.dataclass(frozen=True)
class Variant:
    """Written as ``ddp``, ``ddp:4`` for four processes, or ``ddp:nproc=4:compile=true``."""

    name: str
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    micro_batch_size: int | None = None

    @classmethod
    def parse(cls, text: str) -> Variant:
        name, *parts = (part.strip() for part in split_outside_brackets(text, ":"))
        options: dict[str, Any] = {}
        for part in parts:
            option = parse_option(f"nproc={part}" if part.isdecimal() else part)
            if option is None:
                raise ConfigError(f"Cannot read {part!r} in {text!r}. Write ddp, ddp:4 or ddp:nproc=4:compile=true.")
            options.update(option)
        size = options.pop("micro_batch_size", None)
        if size is not None and (type(size) is not int or size < 1):
            raise ConfigError(f"micro_batch_size in {text!r} must be a whole number from 1.")
        return cls(name, options, size)

    def but(self, **options: Any) -> Variant:
        return dataclasses.replace(self, options={**self.options, **options})

    def _others(self) -> list[str]:
        others = {key: value for key, value in self.options.items() if key != "nproc"}
        return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in others.items()]

    def __str__(self) -> str:
        parts = [self.name, *([str(self.options["nproc"])] if "nproc" in self.options else []), *self._others()]
        return ":".join(parts + [f"micro_batch_size={self.micro_batch_size}"] * bool(self.micro_batch_size))

    def flags(self) -> list[str]:
        flags = [f"--engine={self.name}", *([f"--nproc={self.options['nproc']}"] if "nproc" in self.options else [])]
        flags += [word for option in self._others() for word in ("-o", option)]
        return flags + [f"--micro-batch-size={self.micro_batch_size}"] * bool(self.micro_batch_size)


def split_outside_brackets(text: str, separator: str) -> list[str]:
    """So that a value may be a JSON list, object or string."""
    parts, depth, is_quoted = [""], 0, False
    for letter in text:
        is_quoted ^= letter == '"'
        depth += 0 if is_quoted else (letter in "[{") - (letter in "]}")
        if letter == separator and not depth and not is_quoted:
            parts.append("")
        else:
            parts[-1] += letter
    return parts


@dataclasses.dataclass(frozen=True)
class Candidates:
    plain: list[Variant]  # the first of them is what the others have to agree with
    thrifty: list[Variant]  # worth a trial where memory is short, or several processes have won
    switches: list[str]  # options to try on the first that runs, which the others then get too
    tunings: list[dict[str, Any]]  # options to try on the winner, one after the other
    shared_options: Mapping[str, Any]
    budget: float  # seconds
    remembers: bool
