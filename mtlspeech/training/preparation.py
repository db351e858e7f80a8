"""From a config to tasks: read the corpora, split them, and load or compute their features."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from mtlspeech.config import TrainConfig, TrainerConfig
from mtlspeech.corpora.corpus import Corpus, pool_corpora, raise_for_faults
from mtlspeech.corpora.demo import write_demo
from mtlspeech.corpora.splits import Partition, SplitRequest, split_tasks
from mtlspeech.errors import InputError, format_error
from mtlspeech.tasks.base import TaskOptions
from mtlspeech.tasks.data import Task

if TYPE_CHECKING:
    import torch

Requests = Mapping[str, list[SplitRequest]]
"""By task, one for each of its corpora."""


def prepare_tasks(config: TrainConfig, corpus_cache: dict[str, Corpus]) -> list[Task]:
    """`corpus_cache` keeps each reader's corpus for the later jobs of a sweep."""
    from mtlspeech.features.cache import load_or_compute_features  # help imports no torch

    if config.demo:
        write_demo(config.cache_dir, "timit", "iemocap")
    requests = _read_corpora(config, corpus_cache)
    corpora, partitions = _pool_and_split(requests, config)
    frames, undecodable, device = {}, {}, select_device(config.trainer)
    for name, task in config.tasks.items():
        frames[name], faults = load_or_compute_features(
            corpora[name].utterances, config.feat, task.resolution, config.cache_dir, device
        )
        undecodable.update(faults)
    if undecodable:
        requests = {
            name: [r._replace(corpus=r.corpus.drop_faulty_clips(undecodable)) for r in pool]
            for name, pool in requests.items()
        }
        corpora, partitions = _pool_and_split(requests, config)
    for fault in _list_faults(requests):
        logging.getLogger("mtlspeech").warning("skipped %s", fault)

    tasks = []
    for name, task in config.tasks.items():
        unit = config.get_sampling_unit(name)
        options = TaskOptions(
            name, task.resolution, unit, task.class_weights, config.label_smoothing
        )
        tasks.append(
            Task.from_corpus(
                corpora[name], partitions[name], frames[name], task.type_class, options
            )
        )
    return tasks


def select_device(config: TrainerConfig) -> "torch.device":
    """Return the job's first GPU, or else the CPU, without importing Lightning."""
    import torch

    if config.accelerator not in (None, "auto", "cuda", "gpu") or not torch.cuda.is_available():
        return torch.device("cpu")
    index = config.devices[0] if isinstance(config.devices, list) and config.devices else 0
    return torch.device("cuda", min(index, torch.cuda.device_count() - 1))


def _read_corpora(config: TrainConfig, corpus_cache: dict[str, Corpus]) -> Requests:
    """Read every corpus before raising any error, so that one run names them all."""
    requests: dict[str, list[SplitRequest]] = {name: [] for name in config.tasks}
    errors = []
    for name, task in config.tasks.items():
        for reader, split, prefix in task.sources:
            try:
                corpus = corpus_cache.get(repr(reader)) or reader.read(skip_faulty=True)
            except (InputError, OSError) as error:
                errors.append(format_error(error))
                continue
            corpus_cache[repr(reader)] = corpus
            if config.demo and corpus.synthetic:  # small by design, and not a partial copy
                corpus = replace(corpus, counts={})
            requests[name].append(SplitRequest(corpus, split, prefix))
    if errors:
        raise InputError("\n".join(errors + ([] if config.skip_faulty else _list_faults(requests))))
    return requests


def _pool_and_split(
    requests: Requests, config: TrainConfig
) -> tuple[dict[str, Corpus], dict[str, Partition]]:
    if not config.skip_faulty:
        raise_for_faults(_list_faults(requests))
    corpora = {name: pool_corpora([r.corpus for r in pool]) for name, pool in requests.items()}
    for name, corpus in corpora.items():
        config.tasks[name].type_class.check_corpus(corpus)
    return corpora, split_tasks(requests, config.fold)


def _list_faults(requests: Requests) -> list[str]:
    corpora = (request.corpus for pool in requests.values() for request in pool)
    return list(dict.fromkeys(fault for corpus in corpora for fault in corpus.faults))
