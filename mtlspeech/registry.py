"""Component lookup: built-in classes by package, and a user's classes by import path."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, JsonValue, field_validator, model_validator

from mtlspeech.errors import InputError

Component = TypeVar("Component")


def find_components(base: type[Component]) -> list[type[Component]]:
    """Return the concrete subclasses of `base` that the modules of its package define.

    A new module in that package is thereby registered, with no edit elsewhere.
    """
    package = import_module(base.__module__.rpartition(".")[0])
    module_infos = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    return [
        member
        for module in (import_module(info.name) for info in module_infos)
        for member in vars(module).values()
        if inspect.isclass(member)
        and member.__module__ == module.__name__
        and member is not base
        and issubclass(member, base)
        and not inspect.isabstract(member)
    ]


class ComponentSpec(
    BaseModel, extra="forbid", frozen=True, validate_by_name=True, serialize_by_alias=True
):
    """A class by its import path, with keyword arguments that are never instantiated themselves."""

    target: str = Field(alias="_target_")
    args: dict[str, JsonValue] = {}

    @model_validator(mode="before")
    @classmethod
    def _check_mapping(cls, values: Any) -> Any:
        if isinstance(values, str):
            raise ValueError(f"is a section; set its key _target_={values}")
        return values

    @field_validator("target")
    @classmethod
    def _check_target(cls, target: str) -> str:
        if not re.fullmatch(r"\w+(\.\w+)+", target):
            raise ValueError("should be MODULE.CLASS, such as my_trunk.Gru")
        return target

    def import_class(self, key: str) -> Any:
        """Import the class. `key` is the config section, such as `net`, for error messages."""
        module_name, _, class_name = self.target.rpartition(".")
        try:
            with import_from_working_directory():
                return getattr(import_module(module_name), class_name)
        except (ImportError, AttributeError) as error:
            raise InputError(
                f"{key}._target_={self.target}: {error}",
                hint="the module should be installed, in the working directory, or on PYTHONPATH",
            ) from error

    def build_instance(self, key: str, *positional: object) -> Any:
        """Call the class with `positional` and `args`."""
        component_class = self.import_class(key)
        try:
            return component_class(*positional, **self.args)
        except (TypeError, ValueError) as error:
            raise InputError(f"{key}.args={self.args}: {self.target} raised: {error}") from error


@contextmanager
def import_from_working_directory() -> Iterator[None]:
    """Search the working directory last. `python -m` searches it, but a script does not."""
    sys.path.append(directory := str(Path.cwd()))
    try:
        yield
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(directory)]
