"""Aggregators, backbones, losses and readers by name, so that users can add their own.

A model file names kinds and never code: opening one imports nothing.
"""

import inspect
import json
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

from netvlad.errors import InputError

Maker = Callable[..., Any]  # a class or a function

IMPORT_VARIABLE = "NETVLAD_IMPORT"


class Registry:
    """The classes or functions that can fill one `role`, such as "aggregator": built in, or added by the user."""

    by_role: ClassVar[dict[str, "Registry"]] = {}

    def __init__(self, role: str, built_in: Mapping[str, Maker] | None = None) -> None:
        self.role = role
        self.by_role[role] = self
        self.built_in = dict(built_in or {})
        self.added: dict[tuple[str, str], Maker] = {}  # by name and module, oldest first

    def register[Registered: Maker](self, name: str) -> Callable[[Registered], Registered]:
        """A decorator that makes a class or a function known as `name`."""
        if name in self.built_in:
            raise InputError(f"The {self.role} '{name}' is built in. Register yours under another name.")

        def add(maker: Registered) -> Registered:
            self.added.pop((name, maker.__module__), None)  # a notebook's cell may run again
            self.added[name, maker.__module__] = maker
            return maker

        return add

    @property
    def names(self) -> list[str]:
        """All names that can be chosen, the built-in ones first."""
        return list(dict.fromkeys([*self.built_in, *(name for name, _ in self.added)]))

    def find(self, name: str, module: str | None = None) -> Maker:
        """What is registered as `name`. `module` is where a model file says that it came from."""
        if name in self.built_in:
            return self.built_in[name]
        if module is not None and (name, module) in self.added:
            return self.added[name, module]
        namesakes = [maker for (known, origin), maker in self.added.items() if known == name]
        # A script is __main__ when it runs and has a name when it is imported. Other namesakes are other code.
        if namesakes and (module is None or "__main__" in (module, namesakes[-1].__module__)):
            return namesakes[-1]
        if module is None:
            raise InputError(
                f"Unknown {self.role} '{name}'. Choose from: {', '.join(self.names)}. "
                f"For one that your module registers, set {IMPORT_VARIABLE}=MODULE."
            )
        if module == "__main__":
            way_out = f"Run that code first, or put it in a module and set {IMPORT_VARIABLE}=MODULE"
            raise InputError(f"The model's {self.role} '{name}' was defined in a script or a notebook. {way_out}.")
        raise InputError(
            f"The model's {self.role} '{name}' comes from the module {module}. "
            f"In Python, import {module} first. For a command, set {IMPORT_VARIABLE}={module}."
        )

    def name_of(self, maker: Maker) -> str:
        """The name that a model file gives to `maker`: the last one that it was registered under."""
        named = [*self.built_in.items(), *((name, added) for (name, _), added in self.added.items())]
        names = [name for name, known in named if known is maker]
        return names[-1] if names else maker.__name__

    def choose(self, options: Mapping[str, Any]) -> tuple[Maker, dict[str, Any]]:
        """The class or function that a config names by `_target_` or else by `name`, and the config's other keys."""
        arguments = dict(options)
        name, target = arguments.pop("name", None), arguments.pop("_target_", None)
        maker = locate(target) if target else self.find(str(name))
        return maker, arguments

    def create(self, options: Mapping[str, Any], **offered: Any) -> Any:
        """Call what a config names, with its other keys, and with those of the `offered` arguments that it takes."""
        maker, arguments = self.choose(options)
        signature = _signature(maker)
        takes_any = any(argument.kind is argument.VAR_KEYWORD for argument in signature.parameters.values())
        accepted = {name: value for name, value in offered.items() if takes_any or name in signature.parameters}
        arguments = accepted | arguments
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise InputError(f"The options of the {self.role} {self.name_of(maker)} do not fit: {error}.") from error
        return maker(**arguments)


class Part:
    """A part of a model. It records its constructor's arguments in `config`, from which a model file rebuilds it."""

    config: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        part = super().__new__(cls)
        _, *parameters = inspect.signature(cls.__init__).parameters.values()  # without self
        positional = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)}
        # With the defaults written out, a later change to them leaves saved models as they were.
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        part.config = defaults | positional | kwargs
        return part

    def check_config(self) -> None:
        """Raise `InputError` if a model file could not hold the constructor's arguments, which it stores as JSON."""
        try:
            json.dumps(self.config)
        except TypeError as error:
            raise InputError(
                f"{type(self).__name__} cannot be saved: its arguments must be numbers, text or lists ({error})."
            ) from error


def _signature(maker: Maker) -> inspect.Signature:
    """That of a `Part` is its constructor's, where `inspect` may find `__new__` first."""
    return inspect.signature(partial(maker.__init__, None) if inspect.isclass(maker) else maker)


def locate(path: str) -> Any:
    """Import a module, or a name in one. The working folder is searched too, as it is for `python -m`."""
    searched = [] if os.getcwd() in sys.path else [os.getcwd()]  # noqa: PTH109
    sys.path.extend(searched)
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"Cannot import {path}: {error}. Its module must be installed, in the working folder or on PYTHONPATH."
        ) from error
    finally:
        for folder in searched:
            sys.path.remove(folder)


def named_modules() -> list[str]:
    """The user's modules in NETVLAD_IMPORT."""
    return os.environ.get(IMPORT_VARIABLE, "").replace(",", " ").split()


def import_users_modules() -> None:
    """Import the modules in NETVLAD_IMPORT, which registers their kinds. Commands call this as they start."""
    for module in named_modules():
        locate(module)
