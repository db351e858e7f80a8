"""The paper's fully connected layers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Self

from torch import Tensor, nn

from mtlspeech.kernels import Linear, relu_dropout
from mtlspeech.models.trunks.base import Trunk, TrunkSpec


class HiddenLayers(nn.ModuleList):
    """Linear layers between consecutive `sizes`, each followed by ReLU and dropout."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__(Linear(*pair) for pair in pairwise(sizes))

    def apply_layers(self, hidden: Tensor, dropout: float) -> Tensor:
        for layer in self:
            hidden = relu_dropout(layer(hidden), dropout)
        return hidden


class DenseTrunk(HiddenLayers, Trunk):
    """Each frame is spliced with `context` neighbors on each side."""

    kind = "dense"
    sampling_units = ("frame", "utterance")
    net_keys = ("hidden", "context")
    context: int

    @classmethod
    def from_spec(cls, spec: TrunkSpec) -> Self:
        trunk = cls([spec.layout.size * (2 * spec.context + 1), *spec.hidden])
        trunk.output_size = spec.hidden[-1]
        trunk.context = trunk.training_context = spec.context
        return trunk

    def forward(
        self, features: Tensor, mask: Tensor | None, dropout: float, norms: nn.ModuleList
    ) -> Tensor:
        if self.context:
            features = features.unfold(1, 2 * self.context + 1, 1).transpose(2, 3).flatten(2)
        return self.apply_layers(features, dropout)
