"""Finding the user's modules, and building the class that a slot's `_target_` names."""

import importlib
import inspect
import json
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from gacc import conf
from gacc.launcher.config import keys
from gacc.launcher.config.load import plain
from gacc.launcher.config.nodes import Node, Slot
from gacc.launcher.config.schema import Config
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_folder
from gacc.launcher.io.files import write_atomically

Parameters = dict[str, inspect.Parameter]

_offered: set[str] = set()


def make_importable(folder: Path) -> None:
    """Puts a folder last on the import path, where it hides no installed module. Ranks inherit the path."""
    entry = str(folder.resolve())
    if entry not in sys.path:
        sys.path.append(entry)
    _offered.add(entry)


def module_folders() -> list[Path]:
    """The folders that were made importable, in the order that they are searched."""
    return [Path(entry) for entry in dict.fromkeys(sys.path) if entry in _offered]


def record_modules(folder: Path) -> None:
    """Notes in a run folder where the user's own modules are."""
    folders = [str(path) for path in module_folders()]
    write_atomically(folder / run_folder.MODULES, json.dumps(folders, indent=2) + "\n")


def restore_modules(folder: Path) -> None:
    """Makes the run's own classes importable again. Folders named on this command line come first."""
    for path in run_folder.modules(folder):  # If a class is missing even so, that error says how to supply it.
        make_importable(path)


def build(slot: Slot, name: str, /, **context: Any) -> Any:
    """Calls the slot's class with its keys. `name` is the slot's own key, such as `optimizer`."""
    factory = locate(slot.target, name)
    if _is_from_torch_optim(factory):
        raise InputError(
            f"{name}._target_={slot.target} is a torch.optim class, and only `optimizer` takes those, if they are "
            f"optimizers. Choose a shipped {name} (`gacc recipes` lists them), or write one as in docs/strategies.md."
        )
    return factory(**arguments(slot, name, factory, **context))


def _is_from_torch_optim(factory: object) -> bool:
    from torch.optim import Optimizer, lr_scheduler

    return isinstance(factory, type) and issubclass(factory, Optimizer | lr_scheduler.LRScheduler)


def arguments(slot: Slot, name: str, factory: Callable[..., Any], /, **context: Any) -> dict[str, Any]:
    """The slot's keys for `factory`. It gets those of `launcher_keys` and `context` that its signature names."""
    named, takes_any = _parameters(factory, name)
    defaults = _shipped_defaults(name, factory)
    extras = plain(slot.model_extra or {})
    declared = {key: getattr(slot, key) for key in keys.fields(type(slot)) if key != keys.TARGET}

    arguments = {key: value for key, value in context.items() if key in named}
    for key, value in (declared | extras).items():
        if key in arguments and key not in extras:
            continue
        is_launchers = key in slot.launcher_keys
        if key in named or (takes_any and not is_launchers):
            arguments[key] = value
            continue
        is_a_default = plain(value) in plain(defaults.get(key, []))
        if not (is_launchers or is_a_default or key in slot.inherited):
            own = [known for known in named if known not in context]
            raise InputError(
                f"{name}.{key} is set, but {slot.target} takes no argument {key}."
                f"{keys.suggest(str(key), own, f'{name}.')} It takes: {', '.join(own) or 'no keys'}."
            )

    for key, parameter in named.items():
        if key not in arguments and parameter.default is parameter.empty:
            if key not in defaults:
                raise InputError(f"{slot.target} needs the argument {key}. Set it with {name}.{key}=VALUE.")
            arguments[key] = defaults[key][0]
    return arguments


def locate(target: str, name: str) -> Callable[..., Any]:
    """Imports the `_target_` of the slot `name`."""
    return import_callable(target, f"{name}.{keys.TARGET}")


def import_callable(target: str, key: str) -> Callable[..., Any]:
    """Imports `module.Class`, the value of the config's `key`. An error in the module's own code is not caught."""
    parts = target.split(".")
    where = f"{key}={target}"
    if len(parts) < 2 or not all(parts) or any(mark in target for mark in "/\\:"):
        raise InputError(f"{where} is not a dotted path. Write it as my_module.MyClass.")
    make_importable(Path.cwd())
    importlib.invalidate_caches()

    found: Any = None
    for count, part in enumerate(parts, start=1):
        path = ".".join(parts[:count])
        if count > 1 and hasattr(found, part):
            found = getattr(found, part)
        elif count > 1 and not hasattr(found, "__path__"):
            public = [known for known in dir(found) if not known.startswith("_")]
            raise InputError(f"{where}: {path.rpartition('.')[0]} has no {part}.{keys.suggest(part, public)}")
        else:
            found = _import_module(path, where)
    if not callable(found):
        raise InputError(f"{where} is not a class or a function. Write it as my_module.MyClass.")
    return found  # type: ignore[no-any-return]


def _import_module(path: str, where: str) -> ModuleType:
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError as error:
        if error.name != path:  # The module exists, and one of its own imports failed.
            raise
        raise InputError(
            f"{where}: cannot find {path}. Check the spelling, and put its file in the working "
            "directory or the --config-dir folder, or install it."
        ) from None


def _parameters(factory: Callable[..., Any], name: str) -> tuple[Parameters, bool]:
    """The arguments that `factory` takes by name, and whether it takes any other.

    A subclass of one of the slot's stock classes is taken to hand its `**kwargs` on to its parent.
    """
    found = inspect.signature(factory).parameters.values()
    named = {p.name: p for p in found if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    if not any(p.kind is p.VAR_KEYWORD for p in found):
        return named, False
    if isinstance(factory, type):
        stock = _stock_classes(name)
        for parent in factory.__mro__[1:]:
            if issubclass(parent, stock):
                handed_on, takes_any = _parameters(parent, name)
                return handed_on | named, takes_any
    return named, True


def _stock_classes(name: str) -> tuple[type, ...]:
    """The classes that gacc, or torch, has for the slot `name`."""
    import torch

    if name == "task":
        return (pkgutil.resolve_name(conf.TASK_BASE),)
    targets = filter(None, map(keys.default_target, _choices(name)))
    found = [pkgutil.resolve_name(target) for target in targets]
    if name == "optimizer":
        found += [each for each in vars(torch.optim).values() if each is not torch.optim.Optimizer]
    return tuple(each for each in found if isinstance(each, type))


def _choices(name: str) -> list[type[Node]]:
    """The schema's nodes for the slot `name`: its base, and one for each shipped choice."""
    field = Config.model_fields.get(name)
    base = None if field is None else keys.section(field)
    return list(keys.family(base or Slot))


def _shipped_defaults(name: str, factory: Callable[..., Any]) -> dict[str, list[Any]]:
    """Each key's defaults among the slot's shipped choices, that of the class's nearest parent first."""
    parents = factory.__mro__ if isinstance(factory, type) else ()

    def distance(node: type[Node]) -> int:
        target = keys.default_target(node)
        shipped = None if target is None else pkgutil.resolve_name(target)
        return parents.index(shipped) if shipped in parents else len(parents)

    defaults: dict[str, list[Any]] = {}
    for node in sorted(_choices(name), key=distance):
        for key, field in keys.fields(node).items():
            if key != keys.TARGET:
                defaults.setdefault(key, []).append(field.default)
    return defaults
