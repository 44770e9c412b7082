"""The launching process's global settings, such as torch's flags and the log levels, which its workers take over."""

from __future__ import annotations

import logging
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from powertrain.compat.python import format_string_of
from powertrain.compute.backend_flags import locate_flag, read_flags, write_flags

# Getters under torch.backends, each with its setter.
_SWITCHES = {
    **{
        f"cuda.{kernel}_sdp_enabled": f"cuda.enable_{kernel}_sdp"
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    },
    "mha.get_fastpath_enabled": "mha.set_fastpath_enabled",
}


@dataclass
class ParentSettings:
    flags: dict[str, Any]
    switches: dict[str, bool]
    next_hook: int  # a new hook that reused the id of a pickled one would replace it
    dtype: torch.dtype
    deterministic: tuple[bool, bool]
    anomaly: bool
    threads: int
    log_levels: dict[str, int]
    log_format: tuple[str | None, str | None] | None
    argv: list[str]

    @classmethod
    def capture(cls, nproc: int) -> ParentSettings:
        loggers = {"": logging.root, **logging.root.manager.loggerDict}
        console = next((h for h in logging.root.handlers if type(h) is logging.StreamHandler), None)
        formatter = (console.formatter or logging.Formatter()) if console else None
        return cls(
            flags=read_flags(),
            switches={setter: getattr(*locate_flag(getter))() for getter, setter in _SWITCHES.items()},
            next_hook=RemovableHandle.next_id,
            dtype=torch.get_default_dtype(),
            deterministic=(
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            anomaly=torch.is_anomaly_enabled(),
            threads=max(1, torch.get_num_threads() // nproc),
            log_levels={n: log.level for n, log in loggers.items() if isinstance(log, logging.Logger) and log.level},
            log_format=(format_string_of(formatter), formatter.datefmt) if formatter else None,
            argv=list(sys.argv),
        )

    def apply(self) -> None:
        write_flags(self.flags)
        for setter, is_on in self.switches.items():
            getattr(*locate_flag(setter))(is_on)
        RemovableHandle.next_id = max(RemovableHandle.next_id, self.next_hook)
        torch.set_default_dtype(self.dtype)
        if self.deterministic[0]:
            torch.use_deterministic_algorithms(True, warn_only=self.deterministic[1])
        torch.set_anomaly_enabled(self.anomaly)
        torch.set_num_threads(self.threads)
        if self.log_format:
            logging.basicConfig(format=self.log_format[0] or "%(message)s", datefmt=self.log_format[1])
        for name, level in self.log_levels.items():
            logging.getLogger(name).setLevel(level)
        sys.argv[:] = self.argv
