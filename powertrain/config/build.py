"""Makes a runner whose hooks build what a config describes."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from omegaconf import OmegaConf

from powertrain import flags
from powertrain.batches import leaves, open_container
from powertrain.config.read import PARTS, TOTAL_STEPS, Config
from powertrain.config.targets import check_targets
from powertrain.engines.base import Engine
from powertrain.engines.registry import get_engine
from powertrain.errors import ConfigError, suggest
from powertrain.loggers.base import Logger
from powertrain.loggers.naming import flat
from powertrain.runners.assemble import listed
from powertrain.runners.runner import Runner
from powertrain.runners.settings import NAMES, check_settings

SAVED_NAME = "resolved-config.yaml"
_TAKES_ONE = ("optimizer", "scheduler")  # the model's parameters; the optimizer


def build_runner(config: Config) -> Runner:
    values = config.values
    values["runner"] = values.get("runner") or {"_target_": "powertrain.SupervisedRunner"}
    for section in ("runner", *PARTS):
        for key, entry in _entries(config, section):
            check_targets(config, key, entry, supplied=section in _TAKES_ONE)
    check_targets(config, "engine", values.get("engine"))
    settings = {name: _checked(config, name, value) for name, value in values.items() if name in NAMES}
    base = get_object(values["runner"].get("_target_", "builtins.dict"))
    if not isinstance(base, type) or not issubclass(base, Runner):
        raise config.error("runner", "its _target_ has to be a subclass of powertrain.Runner.")
    for part in (part for part in ("loaders", "model") if values.get(part) is None):
        if getattr(base, f"get_{part}").__module__.startswith("powertrain."):
            raise config.error("", f"it has no {part!r}, and its runner has no get_{part}.")
    hooks = {f"get_{part}": _hook(config, part, base) for part in PARTS if values.get(part) or part == "loggers"}
    kind = type(base.__name__, (base,), {"__module__": __name__, **hooks})
    runner = _built(config, "runner", {**values["runner"], "_target_": kind})
    for name, value in settings.items():
        setattr(runner, name, value)
    if runner.hparams is None or "hparams" in settings:
        described = flat({part: values[part] for part in PARTS[:5] if values.get(part)})
        runner.hparams = {**described, **(runner.hparams or {})}
    return runner


def _entries(config: Config, section: str) -> Iterator[tuple[str, Any]]:
    """A section is one entry, or a list or mapping of them, of which null ones are left out."""
    node = config.values.get(section)
    if node is None or (isinstance(node, dict) and "_target_" in node):
        yield from [(section, node)] * (node is not None)
        return
    members = enumerate(node) if isinstance(node, list) else node.items() if isinstance(node, dict) else [("", node)]
    for name, entry in ((name, entry) for name, entry in members if entry is not None):
        if not isinstance(entry, dict) or "_target_" not in entry:
            key, wrong = (f"{section}.{name}", entry) if isinstance(entry, dict) else (section, node)
            slip = (
                next((k for k in wrong if "targ" in str(k) and "key" not in str(k)), None)
                if isinstance(wrong, dict)
                else None
            )
            fix = (
                suggest(slip, ["_target_"]).partition(" Known")[0]
                if slip
                else "Write `_target_: module.Name`, with its arguments beside it."
            )
            raise config.error(f"{key}.{slip}" if slip else key, f"it has no _target_. {fix}")
        yield f"{section}.{name}", entry


def _checked(config: Config, name: str, value: Any) -> Any:
    if name == "engine" and isinstance(value, dict) and "_target_" in value:
        value = _built(config, name, value)
    try:
        if name == "engine" and not isinstance(value, Engine):
            value = _engine(value)
        return check_settings({name: value}).get(name)
    except ConfigError as error:
        raise config.error(name, str(error)) from None


def _engine(given: Any) -> Engine | None:
    """With ``--engine``, the file's own need not run on this machine."""
    options = dict(given) if isinstance(given, dict) else {"name": given or "de"}
    name, chosen = options.pop("name", "de"), flags.given_settings().get("engine")
    if chosen not in (None, name):
        options = {key: value for key, value in options.items() if key in Engine.Options.__annotations__}
        options.pop("precision", None)
    return get_engine(chosen or name, **{**options, **flags.given_options()})


def _built(config: Config, key: str, entry: Mapping[str, Any], *first: Any) -> Any:
    try:
        if not first:
            return instantiate(_escaped(entry), _convert_="all")
        return instantiate({**_escaped(entry), "_partial_": True}, _convert_="all")(*first)
    except (InstantiationException, TypeError, ValueError) as error:
        cause = error.__cause__ or error if isinstance(error, InstantiationException) else error
        inner = str(error).rpartition("full_key: ")[2] if "full_key: " in str(error) else ""
        raise config.error(f"{key}.{inner}" if inner else key, f"{type(cause).__name__}: {cause}") from cause


def _mapped(node: Any, function: Callable[[Any], Any]) -> Any:
    opened = open_container(node)
    return function(node) if opened is None else opened[1]([_mapped(member, function) for member in opened[0]])


def _escaped(node: Any) -> Any:
    """The values are resolved already, so a ``${`` that is left is plain text."""
    return _mapped(node, lambda value: value.replace("${", "\\${") if isinstance(value, str) else value)


def _hook(config: Config, section: str, base: type[Runner]) -> Callable[..., Any]:
    def build(runner: Runner, key: str, entry: Any, owner: Any) -> Any:
        if TOTAL_STEPS in leaves(entry):
            if section not in ("optimizer", "scheduler", "callbacks", "loggers") or runner.total_steps is None:
                raise config.error(
                    key, "${total_steps} is known only after the model, and needs max_steps for a stream."
                )
            entry = _mapped(entry, lambda value: runner.total_steps if value == TOTAL_STEPS else value)
        if section not in _TAKES_ONE:
            return _built(config, key, entry)
        owner = _partner(config, key, owner)
        if section == "optimizer":
            members = owner.values() if isinstance(owner, dict) else [owner]
            owner = list(dict.fromkeys(parameter for member in members for parameter in member.parameters()))
        return _built(config, key, entry, owner)

    def hook(runner: Runner, *arguments: Any, **keywords: Any) -> Any:
        owner = next(iter([*arguments, *keywords.values()]), None)
        made = {key: build(runner, key, entry, owner) for key, entry in _entries(config, section)}
        if section in made and section not in ("callbacks", "loggers"):
            return made[section]
        named = {key.partition(".")[2] or key: value for key, value in made.items()}
        if section == "loggers":
            own = [] if made else listed(base.get_loggers(runner))
            return [*named.values(), *own, _ConfigKeeper(config.values)]
        return list(named.values()) if isinstance(config.values[section], list) else named

    hook.__signature__ = inspect.signature(lambda runner, *arguments: None)  # type: ignore[attr-defined]
    return hook


def _partner(config: Config, key: str, owner: Any) -> Any:
    """One of several optimizers trains the model of its own name; likewise for schedulers and optimizers."""
    section, _, name = key.partition(".")
    if not name and (section == "optimizer" or not isinstance(owner, dict)):
        return owner
    known = (
        owner if isinstance(owner, dict) else dict(owner.named_children()) if section == "optimizer" else {name: owner}
    )
    if name not in known:
        what = "a model, or a part of the model" if section == "optimizer" else "an optimizer"
        raise config.error(key, f"it has to be named after {what}. {suggest(name, known)}")
    return known[name]


class _ConfigKeeper(Logger):
    """Writes the config to the run's folder, with what the flags have changed."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = copy.deepcopy(values)
        self.values.update({name: value for name, value in flags.given_settings().items() if name != "engine"})
        self.has_engine_flags = "engine" in flags.given_settings() or bool(flags.given_options())

    def start(self, runner: Runner) -> None:
        if runner.logdir is None:
            return
        values = {name: value for name, value in self.values.items() if name not in ("overwrite", "restart_epoch")}
        if self.has_engine_flags:
            options = runner.engine.given_options.items()
            values["engine"] = {
                "name": runner.engine.name,
                **{k: v for k, v in options if OmegaConf.is_list(v) or isinstance(v, (int, float, str, list, dict))},
            }
        (Path(runner.logdir) / SAVED_NAME).write_text(OmegaConf.to_yaml(_escaped(values)), encoding="utf-8")
