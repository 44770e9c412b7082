"""What programs may rely on. `python tests/public_api.py` adds what is new to released/api.txt, and takes out nothing.

A line is a name with its members or arguments. `2:x` is the third by position, and `x!` has no default.
"""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import powertrain as pt
from powertrain import strategy
from powertrain.cli.main import build_parser
from powertrain.engines.distributed import DistributedEngine
from powertrain.engines.registry import ALIASES, PRESETS
from powertrain.runners.settings import NAMES

RECORD = Path(__file__).parent / "released/api.txt"
MODULES = ["powertrain", *(f"powertrain.{name}" for name in ("conformance", "dl", "metrics", "utils"))]
# Those that users subclass or are handed. Of other classes, the constructor is public.
OPEN = {"Runner", "SupervisedRunner", "Callback", "CallbackKind", "Logger", "Engine"}
FOR_USERS = (
    "backward barrier broadcast data_rank data_size device full_parameters gather gather_from_all gather_objects "
    "gradient_norms is_manual_step local_rank measure_gradients name peak_memory precision rank reduce replace "
    "whole_weights world_size"
)
# What the manual offers of classes that are not OPEN.
OFFERED = {
    "powertrain.callbacks.runner_protocol:CallbackContext": "is_running is_training_run is_trial has_recovered "
    "is_stopping is_batch_counted with_batch_metrics stop_now",
    "powertrain:EMACallback": "average_parameters",
    "powertrain:SWACallback": "average_parameters",
    "powertrain:FileStream": "state_dict load_state_dict",
    "powertrain:ShardedStream": "set_epoch",
    "powertrain:ShuffleBuffer": "state_dict load_state_dict set_epoch",
}
# Their other members and arguments are their libraries'.
TRAINERS = ["powertrain.lightning:Trainer", "powertrain.transformers:Trainer"]
# What the manual's page on writing an engine offers to a strategy, and then to a subclass of Engine.
FOR_STRATEGIES = {
    "Strategy": "setup before_step forward_backward reduce_gradients local_gradients optimizer_step zero_grad "
    "sharded_state_dict load_shards full_parameters user_code Options Runtime capabilities",
    "Context": "state_dict parameters rank world_size device collectives world",
    "ActiveStep": "forward backward is_last",
    "Capabilities": "__init__",
    "LocalGradients": "tensors squared_norm",
    "Shard": "__init__ of_all",
    "ShardedValue": "from_shards",
}
BASES = ["distributed:DistributedEngine", "partitioned:PartitionedEngine", "gathering:GatheringEngine"]
FOR_ENGINES = (
    "Options refusals zeroes_unused differing_layers _place _forward _backward _finish_reduction run_pieces "
    "_local_gradients update zero_grad stepped_optimizers differences _adapt_to_trainable export_state launch "
    "prepare reduce_step close"
)


def arguments(call):
    words = set()
    for place, one in enumerate(one for one in inspect.signature(call).parameters.values() if one.name != "self"):
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            words.add("*" if one.kind == one.VAR_POSITIONAL else "**")
        else:
            words.add(f"{place}:" * (one.kind != one.KEYWORD_ONLY) + one.name + "!" * (one.default is one.empty))
    return words


def members(kind):
    if issubclass(kind, pt.Engine):
        return set(FOR_USERS.split()) & set(dir(pt.get_engine("cpu"))) if kind is pt.Engine else set()
    ours = [base for base in kind.__mro__ if base.__module__.startswith("powertrain.")]
    exported = [base for base in ours[1:] if base.__name__ in OPEN and base.__name__ != kind.__name__]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    return {name for name in names if name[0] != "_" and not any(hasattr(base, name) for base in exported)}


def described(title, value):
    if not inspect.isclass(value):
        yield f"{title}()", arguments(value) if callable(value) else set()
        return
    yield f"{title}()", arguments(value.__init__) if inspect.isfunction(value.__init__) else set()
    if value.__name__ in OPEN:
        yield title, members(value)
        for name in members(value):
            if inspect.isfunction(method := inspect.getattr_static(value, name, None)):
                yield f"{title}.{name}()", arguments(method)


def offered(title, kind, names):
    for name in names.split():
        member = getattr(kind, name)
        yield f"{title}.{name}", arguments(member) if inspect.isroutine(member) else set()


def flags_of(parser):
    return {word for action in parser._actions for word in action.option_strings}


def current():
    api = {"settings": set(NAMES), "engines": {*PRESETS, *ALIASES}}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            api.update(described(f"{module.__name__}.{name}", getattr(module, name)))
    for path in TRAINERS:
        api[f"{path.replace(':', '.')}()"] = arguments(pkgutil.resolve_name(path).__init__)
    for path, names in OFFERED.items():
        api.update(offered(path.replace(":", "."), pkgutil.resolve_name(path), names))
    api["bases of engines"] = {pkgutil.resolve_name(f"powertrain.engines.{name}").__name__ for name in BASES}
    for name in FOR_ENGINES.split():
        member = getattr(DistributedEngine, name)
        api[f"DistributedEngine.{name}"] = arguments(member) if inspect.isfunction(member) else set()
    api["powertrain.strategy"] = set(strategy.__all__)
    for kind, names in FOR_STRATEGIES.items():
        api.update(offered(f"powertrain.strategy.{kind}", getattr(strategy, kind), names))
    for name, preset in PRESETS.items():
        options = pkgutil.resolve_name(preset.strategy).Options
        api[f"options of {name}"] = {field.name for field in dataclasses.fields(options)}
    parser = build_parser()
    (commands,) = (action.choices for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    api.update({f"powertrain {name}": flags_of(command) for name, command in commands.items()})
    return api | {"flags of a script": flags_of(pt.add_arguments(argparse.ArgumentParser()))}


def recorded():
    lines = (line.partition(" =") for line in RECORD.read_text().splitlines())
    return {title: set(words.split()) for title, _, words in lines}


def breaks(before, now):
    """An argument may gain a default, and a keyword may gain a position. No new argument may lack a default."""
    found = [f"{title} is gone" for title in before.keys() - now.keys()]
    for title in before.keys() & now.keys():
        served = {word.rstrip("!") for word in now[title]}
        served |= {word.rpartition(":")[2] for word in served}
        found += [f"{title} has lost {word}" for word in before[title] if word.rstrip("!") not in served]
        found += [f"{title} now needs {word}" for word in now[title] - before[title] if word.endswith("!")]
    return sorted(found)


if __name__ == "__main__":
    api = current()
    if problems := breaks(recorded(), api):
        raise SystemExit("\n".join(problems))
    RECORD.write_text("".join(" ".join([title, "=", *sorted(api[title])]) + "\n" for title in sorted(api)))
