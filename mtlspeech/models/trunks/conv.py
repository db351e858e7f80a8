"""Convolutions over time and frequency, then dilated residual convolutions over time."""

import math
from itertools import pairwise
from typing import Self

from torch import Tensor, nn

from mtlspeech.kernels import Linear, relu_dropout
from mtlspeech.models.trunks.base import Trunk, TrunkSpec

DILATIONS = (1, 1, 2, 2, 4, 4)  # repeated in a deeper trunk


class ChannelsLastConv(nn.Conv2d):
    """A convolution without bias on `[batch, height, width, channels]`, the fastest layout.

    The stride and the dilation apply to the width.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: tuple[int, int],
        stride: int = 1,
        dilation: int = 1,
    ) -> None:
        padding = (kernel_size[0] // 2, dilation * (kernel_size[1] // 2))
        super().__init__(
            in_channels, out_channels, kernel_size, (1, stride), padding, (1, dilation), bias=False
        )

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # initializing there takes a second of imports
            super().reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class ConvTrunk(Trunk):
    """Each task supplies the batch norms, since tasks differ in corpus and frame rate."""

    kind = "conv"
    sampling_units = ("chunk", "utterance")
    net_keys = ("hidden", "channels")
    context: int

    def __init__(self, spec: TrunkSpec) -> None:
        super().__init__()
        hidden, channels, input_size = spec.hidden, spec.channels, spec.layout.size
        self.plane_count, self.output_size = spec.layout.planes, hidden[-1]
        self.front = nn.ModuleList(
            ChannelsLastConv(*sizes, (3, 3 if depth else 5), stride=2)
            for depth, sizes in enumerate(pairwise([self.plane_count, *channels]))
        )
        if channels:
            input_size = channels[-1] * math.ceil(
                input_size / self.plane_count / 2 ** len(channels)
            )
        self.projection = Linear(input_size, hidden[0])
        dilations = [DILATIONS[depth % len(DILATIONS)] for depth in range(len(hidden))]
        self.blocks = nn.ModuleList(
            ChannelsLastConv(*sizes, (1, 3), dilation=dilation)
            for sizes, dilation in zip(pairwise([hidden[0], *hidden]), dilations, strict=True)
        )
        self.norm_sizes = [*channels, hidden[0], *hidden]
        self.context = len(channels) + sum(dilations)

    @classmethod
    def from_spec(cls, spec: TrunkSpec) -> Self:
        return cls(spec)

    def forward(
        self, features: Tensor, mask: Tensor | None, dropout: float, norms: nn.ModuleList
    ) -> Tensor:
        """In training, the frames at a chunk's ends are kept, with zeros as their context."""
        hidden, norm_iterator = features, iter(norms)
        if len(self.front):
            hidden = hidden.unflatten(2, (self.plane_count, -1)).transpose(2, 3)
            for layer in self.front:
                # An in-place ReLU on this view would copy the gradient.
                hidden = next(norm_iterator)(layer(hidden)).relu()
            hidden = hidden.flatten(2)
        hidden = next(norm_iterator)(self.projection(hidden))[:, None]
        for block in self.blocks:
            residual = relu_dropout(next(norm_iterator)(block(hidden)), dropout)
            hidden = hidden + residual if residual.shape[3] == hidden.shape[3] else residual
        if self.training:
            return hidden[:, 0]
        return hidden[:, 0].narrow(1, self.context, hidden.shape[2] - 2 * self.context)
