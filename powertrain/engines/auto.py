"""``auto``: stands for the engines that are worth a trial on this machine."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import torch

from powertrain.compute import allocator, devices, precision
from powertrain.engine_options import EngineOptions
from powertrain.engines.candidates import Candidates, Variant, split_outside_brackets
from powertrain.engines.engine import Engine
from powertrain.engines.registry import check_name
from powertrain.errors import ConfigError
from powertrain.requirements import DEEPSPEED
from powertrain.validation import Positive, field_types

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class AutoOptions(EngineOptions):
    budget: Positive = 180.0  # seconds, after which only a search for something that fits goes on
    allow_amp: bool = False
    engines: str | list | tuple | None = None  # in place of those that it would try
    remember: bool = True


class AutoEngine(Engine):
    """``nproc`` is the most processes to try."""

    Options = AutoOptions
    options: AutoOptions

    @property
    def spawns(self) -> bool:
        return True

    def launch(self, job: Callable[[], T]) -> T:
        raise ConfigError("The engine 'auto' only chooses another for a Runner. Name that one here.")

    def candidates(self) -> Candidates:
        options, given = self.options, self.given_options
        shared = {key: value for key, value in given.items() if key in field_types(EngineOptions) and key != "nproc"}
        tunings: list[dict[str, object]] = []
        is_slow = self.device.type == "cpu" and not precision.has_native_bf16(self.device)
        if options.allow_amp and "precision" not in given and not is_slow:
            tunings.append({"precision": "amp"})
        if "compile" not in given:
            tunings.append({"compile": True})
        plain, thrifty = self._own_choice() if options.engines is None else (self._named(options.engines), [])
        is_glibc_host = self.device.type == "cpu" and allocator.has_glibc()
        switches = [name for name in ["channels_last", *["keep_freed_memory"] * is_glibc_host] if name not in given]
        return Candidates(plain, thrifty, switches, tunings, shared, options.budget, options.remember)

    def _named(self, engines: str | list[str] | tuple[str, ...]) -> list[Variant]:
        texts = split_outside_brackets(engines, ",") if isinstance(engines, str) else engines
        variants = [Variant.parse(str(text)) for text in texts if str(text).strip()]
        if not variants or any(check_name(variant.name) == self.name for variant in variants):
            raise ConfigError(f"The option engines must name others than {self.name!r}, such as de,ddp:2.")
        return variants

    def _own_choice(self) -> tuple[list[Variant], list[Variant]]:
        if self.device.type == "cpu":  # a core each, or more
            most = self.options.nproc or min(torch.get_num_threads(), 16)
            counts = [most >> halvings for halvings in range(most.bit_length() - 1)]
        else:
            gpus = max(devices.count(self.device), 1) if self.device.index is None else 1
            most = min(self.options.nproc or gpus, gpus)
            counts = [most] * (most > 1)
        has_deepspeed = self.device.type in ("cuda", "cpu") and not DEEPSPEED.why_missing()
        sharded = ["fsdp", "ds-zero2", "ds-zero3"] if has_deepspeed else ["fsdp"]
        plain = [Variant("de"), *(Variant("ddp", {"nproc": count}) for count in counts)]
        return plain, [Variant(name, {"nproc": most}) for name in sharded if counts]
