"""A model directory: `model.json`, and the weights that it has the checksum of."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from torch import Tensor, nn

from mtlspeech.corpora.audio import hash_audio
from mtlspeech.corpora.corpus import UNNAMED_CORPUS, Utterance
from mtlspeech.corpora.splits import Speaker
from mtlspeech.errors import InputError
from mtlspeech.features.extraction import Extractor
from mtlspeech.kernels import freeze_model
from mtlspeech.models.card import (
    CARD_FILE,
    MODEL_DIRECTORY,
    CorpusCard,
    ModelCard,
    StoredCard,
    find_model_directory,
    read_card,
)
from mtlspeech.models.network import Network
from mtlspeech.utils.storage import open_atomic, save_record

WEIGHTS_FILE = "weights.safetensors"
RECORDINGS = "recordings"


@dataclass
class Model:
    """What `train` makes: one network for all tasks, or one for each."""

    card: ModelCard
    networks: list[Network]
    recordings: NDArray[np.int64]
    """A hash of each training and validation file, to recognize it under another name."""

    def get_network(self, task: str) -> Network:
        return next(network for network in self.networks if task in network.tasks)

    def build_extractor(self, tasks: Sequence[str]) -> Extractor:
        """Return the feature extractor for those tasks. This loads a pretrained encoder."""
        resolutions = [self.card.task_types[task].resolution for task in tasks]
        return self.card.frontend.build_extractor(resolutions)

    def save(self, run_directory: Path) -> None:
        """A weight's name starts with the index of its network."""
        tensors = nn.ModuleList(self.networks).state_dict()
        tensors[RECORDINGS] = torch.from_numpy(self.recordings)
        for task, task_type in self.card.task_types.items():
            for name, values in task_type.get_tensors().items():
                tensors[f"decoder.{task}.{name}"] = torch.from_numpy(values)
        self.card.frontend.save_assets(run_directory / MODEL_DIRECTORY)
        save_model(run_directory, self.card, tensors)

    @classmethod
    def load(cls, run_directory: Path, trust_code: bool = False) -> "Model":
        """Load for inference on the CPU. Without `trust_code`, nothing is imported."""
        card, directory = read_card(run_directory, ModelCard), find_model_directory(run_directory)
        if card.custom_trunks and not trust_code:
            raise InputError(
                f"{directory / CARD_FILE}: loading would run the class "
                f"{card.custom_trunks[0].target}; if you trust this model, add --trust-code "
                "(in Python, trust_code=True)"
            )
        frontend = card.frontend.locate_assets(directory)
        for task_card in card.tasks.values():
            task_card.feature = frontend
        with open_tensors(run_directory, card) as tensors:
            recordings = tensors.pop(RECORDINGS).numpy()
            for task, task_type in card.task_types.items():
                task_type.load_tensors(_pop_arrays(tensors, f"decoder.{task}."))
            # On the meta device, a damaged card cannot allocate memory.
            with torch.device("meta"), torch.random.fork_rng(devices=[]):
                networks = [Network(card, network_card) for network_card in card.networks]
            nn.ModuleList(networks).load_state_dict(tensors, assign=True)
        freeze_model(nn.ModuleList(networks))
        return cls(card, networks, recordings)


def _pop_arrays(tensors: dict[str, Tensor], prefix: str) -> dict[str, NDArray[np.generic]]:
    names = [name for name in tensors if name.startswith(prefix)]
    return {name.removeprefix(prefix): tensors.pop(name).numpy() for name in names}


def save_model(run_directory: Path, card: StoredCard, tensors: dict[str, Tensor]) -> None:
    # safetensors rejects tensors that share memory, as tied weights do.
    copies = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    content = safetensors.torch.save(copies)
    with open_atomic(run_directory / MODEL_DIRECTORY / WEIGHTS_FILE) as file:
        file.write(content)
    card = card.model_copy(update={"weights_sha256": hashlib.sha256(content).hexdigest()})
    save_record(run_directory / MODEL_DIRECTORY / CARD_FILE, card)


@contextmanager
def open_tensors(run_directory: Path, card: StoredCard) -> Iterator[dict[str, Tensor]]:
    """Yield the stored tensors. An error in using them is reported as a fault of the file."""
    path = find_model_directory(run_directory) / WEIGHTS_FILE
    if not path.is_file():
        raise InputError(f"{path}: missing; copy the complete model directory")
    content = path.read_bytes()
    if (checksum := hashlib.sha256(content).hexdigest()) != card.weights_sha256:
        raise InputError(
            f"{path}: damaged, or another model's; its SHA-256 is {checksum:.12}..., but "
            f"{CARD_FILE} has weights_sha256={card.weights_sha256:.12}..."
        )
    try:
        yield safetensors.torch.load(content)
    except (SafetensorError, LookupError, ValueError, RuntimeError, ZeroDivisionError) as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"{path}: does not fit the network in {CARD_FILE} ({cause:.200})"
        ) from error


def find_seen_speakers(
    utterances: Sequence[Utterance], corpora: Sequence[CorpusCard], recordings: NDArray[np.int64]
) -> set[Speaker]:
    """Return the speakers of `utterances` that a model was trained or validated on.

    They are matched by corpus and id, by id alone if either has no corpus name, or by the
    hash of any of their recordings.
    """
    speakers = {
        Speaker(speaker, corpus.name.casefold())
        for corpus in corpora
        for speaker in corpus.train_speakers + corpus.validation_speakers
    }
    ids, hashes = {speaker.id for speaker in speakers}, set(recordings.tolist())
    return {
        speaker
        for utterance in utterances
        if (speaker := Speaker.from_utterance(utterance)) in speakers
        or Speaker(speaker.id, UNNAMED_CORPUS) in speakers
        or (speaker.corpus == UNNAMED_CORPUS and speaker.id in ids)
        or hash_audio(utterance.audio) in hashes
    }
