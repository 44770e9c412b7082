"""The cache of what ``auto`` has chosen: a JSON file for each script, model and machine."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import sys
from pathlib import Path
from typing import Any

import platformdirs

from powertrain.engines.candidates import Variant
from powertrain.engines.machine import describe_machine, installed_versions
from powertrain.runners.trials.autotune.search import Choice


class CachedChoice:
    """One entry. Its key is a hash of ``facts``, the script's text, the hardware and the libraries' versions."""

    def __init__(self, *facts: Any) -> None:
        script = Path(sys.argv[0] if sys.argv else "")
        digest = hashlib.sha256(script.read_bytes() if script.is_file() else b"")
        digest.update(repr([facts, describe_machine(), installed_versions()]).encode())
        folder = os.environ.get("POWERTRAIN_CACHE") or platformdirs.user_cache_dir("powertrain")
        self.path = Path(folder).expanduser() / "auto" / f"{digest.hexdigest()[:24]}.json"

    def read(self, total_steps: int | None) -> Choice | None:
        """The saved choice, or None if there is none that holds for a run of this length."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # then the trials run again
            saved = json.loads(self.path.read_bytes())
            if saved["most_steps"] is None or (total_steps or math.inf) <= saved["most_steps"]:
                return Choice(Variant.parse(saved["variant"]), saved["reason"])
        return None

    def write(self, choice: Choice) -> bool:
        """Returns whether the file could be written."""
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text(json.dumps({**choice._asdict(), "variant": str(choice.variant)}), encoding="utf-8")
            return True
        return False
