"""Makes a runner whose hooks build what a config describes, and runs it."""

from __future__ import annotations

import contextlib
import difflib
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import OmegaConf
from torch import nn

from powertrain import flags
from powertrain.callbacks.base import listed
from powertrain.config import catalyst
from powertrain.config.read import read_config
from powertrain.config.targets import check_targets, find
from powertrain.config.tree import PARTS, TOTAL_STEPS, Config, as_bool, escaped, members, walk
from powertrain.engines.registry import get_engine
from powertrain.errors import ConfigError, suggest
from powertrain.loggers.base import Logger
from powertrain.loggers.naming import flat
from powertrain.paths.folders import any_path
from powertrain.runners.engine_choice import carried_over
from powertrain.runners.runner import Runner
from powertrain.runners.settings import NAMES, Settings, check_settings
from powertrain.validation import field_types

SAVED_NAME = "resolved-config.yaml"
# The run supplies the first argument of these. The config names it under this key.
_FIRST_ARGUMENT = {"optimizer": "params", "scheduler": "optimizer"}
# These belong to one launch of the run, so the saved config leaves them out.
_NOT_SAVED = ("resume", "restart_epoch", "overwrite", "master_addr", "master_port", "node_rank", "dist_rank")


def run_config(file: str, overrides: Sequence[str] = ()) -> Runner:
    """Check a config, build its runner, and train.

    Args:
        file: The YAML file.
        overrides: Such as ``"optimizer.lr=3e-4"``.

    Returns:
        The runner, after its run.
    """
    config = read_config(file, overrides)
    values = config.values
    switches = catalyst.switches(config)
    values["runner"] = values.get("runner") or {"_target_": "powertrain.SupervisedRunner"}
    for section in ("runner", *PARTS):
        for key, entry in _entries(config, section).items():
            check_targets(config, key, entry, gets_first_argument=section in _FIRST_ARGUMENT)
    settings = _settings(config)
    runner = _runner(config)
    described = flat({part: values[part] for part in PARTS if values.get(part) and part != "loggers"})
    settings["hparams"] = {**described, **(settings.get("hparams") or runner.hparams or {})}
    if catalyst.is_catalysts_runner(type(runner)):
        runner.train(loaders=None, **settings, **switches)
        return runner
    if switches:
        raise config.error(f"run.0.{next(iter(switches))}", "only a subclass of powertrain.dl.Runner takes this.")
    for name, value in settings.items():
        setattr(runner, name, value)
    runner.run()
    return runner


def _entries(config: Config, section: str) -> dict[str, Any]:
    """A section's entries by dotted key. It is one entry, or a list or mapping of them; null ones are left out."""
    node = config.values.get(section)
    is_group = isinstance(node, list) or (
        isinstance(node, dict) and "_target_" not in node and all(isinstance(m, dict | None) for m in node.values())
    )
    named = {f"{section}.{n}": m for n, m in members(node)} if is_group and section != "runner" else {section: node}
    entries = {key: entry for key, entry in named.items() if entry is not None}
    for key, entry in entries.items():
        if isinstance(entry, dict) and "_target_" in entry:
            continue
        if typos := difflib.get_close_matches("_target_", [str(name) for name, _ in members(entry)], 1, 0.7):
            raise config.error(f"{key}.{typos[0]}", "this entry has no _target_. Did you mean '_target_'?")
        raise config.error(key, "it has no _target_. Write `_target_: module.Name`, with its arguments beside it.")
    return entries


@contextlib.contextmanager
def _blamed_on(config: Config, key: str) -> Iterator[None]:
    """Turn an error in building an entry into a ConfigError that names its key."""
    try:
        yield
    except InstantiationException as error:
        inner = str(error).partition("full_key: ")[2].split("\n")[0]
        cause = error.__cause__ or error
        raise config.error(f"{key}.{inner}" if inner else key, _message(cause)) from cause
    except (TypeError, ValueError) as error:
        raise config.error(key, _message(error)) from error


def _message(error: BaseException) -> str:
    return str(error) if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}"


def _instance(entry: Mapping[str, Any], total_steps: int | None = None, **changes: Any) -> Any:
    return instantiate(escaped({**entry, **changes}, total_steps), _convert_="all")


def _settings(config: Config) -> dict[str, Any]:
    settings = {}
    for name in NAMES:
        if name == "engine" or config.values.get(name) is None:
            continue
        hint = field_types(Settings)[name]
        if bool in (hint, *typing.get_args(hint)):
            config.values[name] = as_bool(config.values[name])
        with _blamed_on(config, name):
            settings.update(check_settings({name: config.values[name]}))
    if config.values.get("engine") is not None:
        check_targets(config, "engine", config.values["engine"])
        with _blamed_on(config, "engine"):
            entry = _engine_entry(config.values["engine"])
            engine = _instance(entry) if "_target_" in entry else get_engine(**entry)
            settings.update(check_settings({"engine": engine}))
    return settings


def _engine_entry(given: Any) -> dict[str, Any]:
    """The engine's entry, with the flags applied. With ``--engine``, the file's own need not run on this machine."""
    entry = given if isinstance(given, dict) else {"name": given or "de"}
    chosen = flags.given_settings().get("engine")
    if chosen not in (None, entry.get("name")):
        entry = {"name": chosen, **carried_over(entry)}
    return {**entry, **flags.given_options()}


def _runner(config: Config) -> Runner:
    """An instance of a new subclass of the config's runner, with a ``get_*`` hook for each section."""
    values = config.values
    _, base = find(config, "runner._target_", values["runner"]["_target_"])
    if not isinstance(base, type) or not issubclass(base, Runner):
        raise config.error("runner._target_", "it has to be a subclass of powertrain.Runner.")
    hooks = {f"get_{part}": _hook(config, part, base) for part in PARTS if _entries(config, part)}
    hooks["get_loggers"] = _with_config_keeper(hooks.get("get_loggers", base.get_loggers), _resolved_text(config))
    with _blamed_on(config, "runner"):
        call = _instance(values["runner"], _partial_=True)
        runner = type(base.__name__, (base,), {"__module__": __name__, **hooks})(*call.args, **call.keywords)
    for part in ("loaders", "model", "optimizer"):
        has_hook = f"get_{part}" in hooks or not getattr(base, f"get_{part}").__module__.startswith("powertrain.")
        if not has_hook and getattr(runner, part) is None:
            raise config.error("", f"it has no {part!r}, and its runner has no get_{part}.")
    return runner


def _hook(config: Config, section: str, base: type[Runner]) -> Callable[..., Any]:
    def hook(runner: Runner, *arguments: Any, **keywords: Any) -> Any:
        made = {key: _build(config, runner, key, entry) for key, entry in _entries(config, section).items()}
        if section in made:
            result = made[section]
        elif isinstance(config.values[section], list):
            result = list(made.values())
        else:
            result = {key.partition(".")[2]: value for key, value in made.items()}
        if section in ("callbacks", "loggers") and catalyst.is_catalysts_runner(base):
            setattr(runner, f"_{section}", result)
            return getattr(base, f"get_{section}")(runner)
        return result

    return hook


def _build(config: Config, runner: Runner, key: str, entry: dict[str, Any]) -> Any:
    section, _, name = key.partition(".")
    for node_key, node in walk(entry, key):
        if node == TOTAL_STEPS and runner.total_steps is None:
            raise config.error(
                node_key, "${total_steps} is known only after the model, and needs max_steps for a stream."
            )
    with _blamed_on(config, key):
        if section not in _FIRST_ARGUMENT:
            return _instance(entry, runner.total_steps)
        call = _instance(entry, runner.total_steps, _partial_=True)
        owner = call.keywords.pop(_FIRST_ARGUMENT[section], name)
        return call(_parameters(runner.model, owner) if section == "optimizer" else _optimizer(runner.optimizer, owner))


def _parameters(model: Any, names: Any) -> list[Any]:
    """The parameters of the named submodules, where "" is the model. A list of dicts gives parameter groups."""
    if isinstance(names, list) and all(isinstance(group, dict) for group in names):
        return [{**group, "params": _parameters(model, group.get("params"))} for group in names]
    root = nn.ModuleDict(model) if isinstance(model, Mapping) else model
    parts = dict(root.named_modules(remove_duplicate=False))
    names = [str(name) for name in (names if isinstance(names, list) else [names])]
    for name in names:
        if name not in parts:
            known = [part for part in parts if part and part.count(".") <= name.count(".")]
            raise ConfigError(f"the model has no part {name!r} to train; `params` names one. {suggest(name, known)}")
    return list(dict.fromkeys(parameter for name in names for parameter in parts[name].parameters()))


def _optimizer(optimizers: Any, name: str) -> Any:
    if not isinstance(optimizers, Mapping):
        return optimizers
    if name not in optimizers:
        raise ConfigError(
            f"it has to be named after an optimizer, or have `optimizer: NAME`. {suggest(name, optimizers)}"
        )
    return optimizers[name]


def _resolved_text(config: Config) -> str:
    """The config with what the flags have changed."""
    values = {**config.values, **flags.given_settings()}
    if values.get("engine") is not None or flags.given_options():
        entry = _engine_entry(config.values.get("engine"))
        values["engine"] = {key: value for key, value in entry.items() if key not in _NOT_SAVED}
    kept = {name: value for name, value in values.items() if name not in _NOT_SAVED}
    return OmegaConf.to_yaml(escaped(kept, "${total_steps}"))


def _with_config_keeper(get_loggers: Callable[..., Any], text: str) -> Callable[..., Any]:
    def hook(runner: Runner) -> Any:
        loggers = get_loggers(runner)
        if isinstance(loggers, Mapping):
            return {**loggers, "_config": _ConfigKeeper(text)}
        return [*listed(loggers), _ConfigKeeper(text)]

    return hook


class _ConfigKeeper(Logger):
    """Saves the resolved config. It is a logger, since those start on rank 0 only, once the logdir is locked."""

    def __init__(self, text: str) -> None:
        self.text = text

    def start(self, runner: Runner) -> None:
        if runner.logdir is not None:
            (any_path(runner.logdir) / SAVED_NAME).write_bytes(self.text.encode())
