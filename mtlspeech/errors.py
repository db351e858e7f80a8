"""The exception for invalid user input, and its messages."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

ConfigModel = TypeVar("ConfigModel", bound=BaseModel)


class InputError(Exception):
    """An error in a user's files or settings. The message names the path or key, and the cause."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.hint = hint
        """A remedy that applies to every line of the message."""

    @classmethod
    def from_validation(cls, error: ValidationError, prefix: str = "") -> "InputError":
        """Return an error with one line for each invalid setting, whose key follows `prefix`."""
        lines = []
        for details in error.errors():
            key = prefix + ".".join(str(part) for part in details["loc"])
            if details["type"] == "extra_forbidden":
                lines.append(f"{key}: no such setting")
            elif details["type"] == "missing":
                lines.append(f"{key}: needs a value")
            else:
                cause = details["msg"].removeprefix("Value error, ").removeprefix("Input ")
                lines.append(f"{key}={details['input']}: {cause}")
        return cls("\n".join(lines))


def validate_config(
    config_class: type[ConfigModel], values: object, prefix: str = ""
) -> ConfigModel:
    """Return `values` as a `config_class`, or raise `InputError` with `prefix` before each key."""
    try:
        return config_class.model_validate(values)
    except ValidationError as error:
        raise InputError.from_validation(error, prefix) from error


def format_error(error: object) -> str:
    """Return the message of `error`, as `path: cause` for an `OSError`."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
