"""One process on one device."""

from __future__ import annotations

from powertrain.engines.base import Engine


class SingleDeviceEngine(Engine):
    def notes(self) -> list[str]:
        notes = super().notes()
        if (self.options.nproc or 1) > 1:
            notes.append(
                f"The engine {self.name!r} runs one process, so nproc={self.options.nproc} is not used. "
                "--engine=ddp runs several."
            )
        return notes
