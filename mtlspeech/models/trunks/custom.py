"""The adapter for a user's trunk, from `net._target_`."""

from numbers import Integral
from typing import Self

import torch
from torch import Tensor, nn

from mtlspeech.errors import InputError
from mtlspeech.models.trunks.base import Trunk, TrunkSpec


class CustomTrunk(Trunk):
    """Wraps a module that has `output_size` and `forward(features, lengths)`.

    It may attend to any frame, so it trains on utterances and never shares a sequence among clips.
    """

    kind = "custom"
    sampling_units = ("utterance",)
    net_keys = ()
    context = None

    def __init__(self, module: nn.Module, target: str, input_size: int) -> None:
        super().__init__()
        output_size = getattr(module, "output_size", None)
        if not isinstance(module, nn.Module) or not isinstance(output_size, Integral):
            raise InputError(
                f"net._target_={target}: should be a torch.nn.Module with an integer output_size, "
                f"but is a {type(module).__name__} with output_size={output_size!r}"
            )
        self.module, self.target = module, target
        self.input_size, self.output_size = input_size, int(output_size)

    @classmethod
    def from_spec(cls, spec: TrunkSpec) -> Self:
        if spec.custom_trunk is None:
            raise InputError(f"net.kind={cls.kind}: needs net._target_=MODULE.CLASS")
        with torch.device("cpu"):  # on the meta device, buffers that are not stored would be lost
            module = spec.custom_trunk.build_instance("net", spec.layout.size)
        return cls(module, spec.custom_trunk.target, spec.layout.size)

    def forward(
        self, features: Tensor, mask: Tensor | None, dropout: float, norms: nn.ModuleList
    ) -> Tensor:
        batch_size, frame_count, _ = features.shape
        if mask is None:
            lengths = torch.full((batch_size,), frame_count, device=features.device)
        else:  # `pad_packed_sequence` assumes that the longest utterance has no padding
            lengths = mask.sum(dim=1)
            features = (features * mask[..., None])[:, : int(lengths.max())]
        hidden = self.module(features, lengths)
        expected_shape = (*features.shape[:2], self.output_size)
        if not isinstance(hidden, Tensor) or hidden.shape != expected_shape:
            actual = list(hidden.shape) if isinstance(hidden, Tensor) else type(hidden).__name__
            raise InputError(
                f"net._target_={self.target}: forward returned {actual}; "
                f"expected [batch, time, output_size] = {list(expected_shape)}"
            )
        hidden = nn.functional.pad(hidden, (0, 0, 0, frame_count - hidden.shape[1]))
        return nn.functional.dropout(hidden, dropout, self.training)
