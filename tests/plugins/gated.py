"""A trunk that `test_extending.py` adds to `mtlspeech.models.trunks`."""

from torch import nn

from mtlspeech.models.trunks.base import Trunk


class GatedTrunk(Trunk):
    kind = "gated"
    sampling_units = ("chunk", "utterance")
    context = training_context = 2

    def __init__(self, input_size, output_size):
        super().__init__()
        self.output_size = output_size
        self.convolution = nn.Conv1d(input_size, 2 * output_size, 2 * self.context + 1)

    @classmethod
    def from_spec(cls, spec):
        return cls(spec.layout.size, spec.hidden[-1])

    def forward(self, features, mask, dropout, norms):
        hidden = nn.functional.glu(self.convolution(features.mT).mT)
        return nn.functional.dropout(hidden, dropout)
