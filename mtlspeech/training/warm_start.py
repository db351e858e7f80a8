"""`init=RUN`: starting from a trained model, without testing on its training speakers."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mtlspeech.corpora.audio import hash_audio_files
from mtlspeech.corpora.splits import Speaker
from mtlspeech.errors import InputError
from mtlspeech.models.card import ModelCard, NetworkCard, read_card
from mtlspeech.models.model import Model, find_seen_speakers
from mtlspeech.models.network import Network
from mtlspeech.registry import ComponentSpec
from mtlspeech.tasks.base import TaskType
from mtlspeech.tasks.data import Task


def load_initial_model(run_directory: Path, custom_trunk: ComponentSpec | None) -> Model:
    """Load the model of `init`. Its trunk's code is trusted only if it is `custom_trunk`."""
    trunks = read_card(run_directory, ModelCard).custom_trunks
    return Model.load(run_directory, all(trunk == custom_trunk for trunk in trunks))


def hash_training_audio(tasks: Sequence[Task], initial_model: Model | None) -> NDArray[np.int64]:
    """Return the hashes of all files that the weights are trained or validated on."""
    splits = (data for task in tasks for split, data in task.splits.items() if split != "test")
    hashes = hash_audio_files(r.utterance.audio for data in splits for r in data.references)
    return np.union1d(hashes, initial_model.recordings) if initial_model else hashes


def check_test_speakers(
    task: Task, initial_model: Model, init: Path, allow_known_speakers: bool
) -> Task:
    """Reject test speakers that the initial model has seen, or note them in the protocol."""
    test_speakers = set(map(Speaker.from_utterance, task.utterances_by_split["test"]))
    utterances = [u for u in task.corpus.utterances if Speaker.from_utterance(u) in test_speakers]
    seen = find_seen_speakers(utterances, initial_model.card.corpora, initial_model.recordings)
    if not seen:
        return task
    if not allow_known_speakers:
        ids = ", ".join(sorted(speaker.id for speaker in seen))
        raise InputError(
            f"init={init}: that model was trained on {len(seen)} of {task.name}'s "
            f"{len(test_speakers)} test speakers ({ids:.60}); use its fold and split, "
            "or add allow_known_speakers=true"
        )
    note = f"the initial model learnt from {len(seen)} of {len(test_speakers)} test speakers"
    return replace(task, protocol=f"{task.protocol}; {note}")


def copy_initial_weights(
    initial_model: Model, model_card: ModelCard, card: NetworkCard, network: Network
) -> list[str]:
    """Copy the trunk and the heads that fit into `network`, and return those heads' tasks.

    Of separate initial networks, the one with the first task in common is the source.
    """
    initial_card = initial_model.card
    common_tasks = [task for task in card.tasks if task in initial_card.tasks]
    source = (
        initial_model.get_network(common_tasks[0]) if common_tasks else initial_model.networks[0]
    )
    network.trunk.load_state_dict(source.trunk.state_dict())
    model_card.earlier_corpora = initial_card.corpora
    if initial_card.networks[initial_model.networks.index(source)].head_hidden != card.head_hidden:
        return []
    kept_tasks = []
    for task in (task for task in common_tasks if task in source.tasks):
        initial, current = initial_card.tasks[task], model_card.tasks[task]
        if _describe_outputs(initial.task_type) == _describe_outputs(current.task_type):
            head, initial_head = network.get_head(task), source.get_head(task)
            head.load_state_dict(initial_head.state_dict())
            # The weights expect the normalization that they were trained with.
            head.mean, head.std = initial_head.mean, initial_head.std
            current.normalisation = initial.normalisation
            kept_tasks.append(task)
    return kept_tasks


def _describe_outputs(task_type: TaskType) -> tuple[object, ...]:
    return type(task_type), task_type.output_names, task_type.resolution
