"""One reader per corpus format. A module in this package registers the readers it defines."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from mtlspeech.corpora.readers.base import Reader
from mtlspeech.errors import InputError, validate_config
from mtlspeech.registry import find_components


@cache
def get_readers() -> Mapping[str, type[Reader]]:
    """Return the reader classes that `corpus=NAME` selects, in order of name."""
    readers = {
        reader.name: reader
        for reader in find_components(Reader)  # type: ignore[type-abstract]
        if "name" in vars(reader) and reader.is_selectable
    }
    return dict(sorted(readers.items()))


def build_reader(corpus: str, settings: Mapping[str, Any], prefix: str = "") -> Reader:
    """Validate `settings` for the reader named `corpus`. Errors put `prefix` before each key."""
    readers = get_readers()
    if corpus not in readers:
        raise InputError(f"{prefix}corpus={corpus}: should be one of {', '.join(readers)}")
    if settings.get("root") in (None, ""):
        raise InputError(f"{prefix}root: not given; add {prefix}root=PATH, the path of {corpus}")
    return validate_config(readers[corpus], settings, prefix)
