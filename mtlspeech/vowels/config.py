"""The validated form of `conf/vowels.yaml`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, NonNegativeInt

from mtlspeech.config import Section, Seed
from mtlspeech.corpora.demo import VOWEL_MANIFEST, get_demo_root
from mtlspeech.corpora.readers import build_reader
from mtlspeech.corpora.readers.base import Reader
from mtlspeech.errors import InputError, validate_config

DEMO_CORPUS = "synthetic"


def _parse_group_names(value: object) -> list[str]:
    if value in (None, ""):
        return []
    return [str(name) for name in value] if isinstance(value, list) else [str(value)]


GroupNames = Annotated[list[str], BeforeValidator(_parse_group_names)]


class VowelConfig(Section, frozen=True):
    corpus: Reader
    model: dict[str, Any]
    """The fields of a `Design`. A list holds the candidate values of a hyperparameter search."""
    train_on: GroupNames
    test_on: GroupNames
    fold: NonNegativeInt
    position: Literal["token", "speaker"]
    seed: Seed
    skip_faulty: bool
    is_demo: bool
    cache_dir: Path


def parse_config(
    values: dict[str, Any], cache_directory: Path
) -> tuple[VowelConfig, dict[str, Any]]:
    """Return the validated config, and `values` normalized and completed for the run's record."""
    reader_options = dict(values["corpus"])
    reader_name = str(reader_options.pop("corpus"))
    if is_demo := reader_name == DEMO_CORPUS:
        if (root := reader_options["root"]) is not None:
            raise InputError(
                f"corpus.root={root}: corpus={DEMO_CORPUS} has no root; "
                "add corpus=hillenbrand or corpus=csv"
            )
        reader_name = "csv"
        reader_options["root"] = get_demo_root(cache_directory, "vowels") / VOWEL_MANIFEST
    reader = build_reader(reader_name, reader_options, "corpus.")
    config = validate_config(
        VowelConfig, values | {"corpus": reader, "is_demo": is_demo, "cache_dir": cache_directory}
    )
    effective_values = values | config.model_dump(include={"train_on", "test_on"})
    if not is_demo:
        effective_values["corpus"] = values["corpus"] | reader.model_dump(mode="json")
    return config, effective_values
