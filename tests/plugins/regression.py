"""A task type that `test_extending.py` adds to `mtlspeech.tasks`: a speaker's age in years."""

from dataclasses import asdict, dataclass

import numpy as np

from mtlspeech.corpora.corpus import Segment
from mtlspeech.scoring.metrics import SUPPORT, Metric, Statistics, divide_or_zero
from mtlspeech.tasks.base import MAIN_TABLE, Loss
from mtlspeech.tasks.utterance import UtteranceTaskType

ABSOLUTE_ERROR = 1  # the sum after `SUPPORT`


@dataclass(frozen=True)
class Age:
    years: float | None

    def to_text(self):
        return "(no speech)" if self.years is None else f"{self.years:.1f} years"

    def to_dict(self):
        return asdict(self)

    def to_rows(self, duration):
        return [{"kind": "recording", "start": 0, "end": duration, "years": self.years}]

    def to_tiers(self, task, duration):
        return {task: [Segment(0, duration, self.to_text())]}


def compute_squared_error(examples):
    errors = (examples.logits - examples.targets).square()[:, 0] * examples.mask
    loss = errors.sum() / examples.mask.sum().clamp_min(1)
    return Loss(loss, {"loss": loss.detach()})


def compute_mae(sums):
    return divide_or_zero(sums[..., ABSOLUTE_ERROR, 0], sums[..., SUPPORT, 0])


def read_age(utterance):
    return float(utterance.annotations["age"])


class AgeRegression(UtteranceTaskType):
    name = "age_regression"
    default_metric = "mae"
    annotation_columns = ("age",)

    mean: float
    std: float

    @classmethod
    def derive_fields(cls, corpus, train, options):
        ages = list(map(read_age, train))
        return {"mean": np.mean(ages), "std": np.std(ages)}

    @property
    def output_names(self):
        return ("years",)

    @property
    def csv_columns(self):
        return ["years"]

    def encode_targets(self, utterance, frame_count):
        return np.array([(read_age(utterance) - self.mean) / self.std], np.float32)

    def build_criterion(self, train, options):
        return compute_squared_error

    def apply_activation(self, logits):
        return logits * self.std + self.mean

    def build_prediction(self, output, windows):
        return Age(None if output is None else output.item())

    def tabulate_outputs(self, references, outputs):
        columns = {
            "utterance": [reference.id for reference in references],
            "speaker": [reference.speaker for reference in references],
            "age": [read_age(reference.utterance) for reference in references],
            "predicted": [output.item() for output in outputs],
        }
        return {MAIN_TABLE: columns}

    @classmethod
    def compute_statistics(cls, count_rows):
        rows = count_rows(MAIN_TABLE, "speaker", "age", "predicted")
        speakers = sorted({speaker for speaker, _, _ in rows})
        sums = np.zeros((len(speakers), 2, 1))
        for (speaker, age, predicted), count in rows.items():
            sums[speakers.index(speaker), :, 0] += count, count * abs(float(age) - float(predicted))
        return Statistics(speakers, ["years"], sums)

    @classmethod
    def get_metrics(cls, columns=()):
        return {"mae": Metric(compute_mae, "MAE", False, bounds=(0, np.inf), scale=1)}
