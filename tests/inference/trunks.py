"""Custom trunks, in the ways that people write them."""

import math

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

WIDTH = 8


class Recurrent(nn.Module):
    output_size = 2 * WIDTH

    def __init__(self, input_size, cell="GRU", is_packed=False, is_sorted=False):
        super().__init__()
        self.rnn = getattr(nn, cell)(input_size, WIDTH, 2, batch_first=True, bidirectional=True)
        self.is_packed, self.is_sorted = is_packed, is_sorted

    def forward(self, features, lengths):
        if not self.is_packed:
            return self.rnn(features)[0]
        packed = pack_padded_sequence(features, lengths.cpu(), True, enforce_sorted=self.is_sorted)
        return pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]


class Attention(nn.Module):
    output_size = WIDTH

    def __init__(self, input_size, mask_size="shape", is_persistent=True, max_length=5000):
        super().__init__()
        angles = torch.arange(max_length)[:, None] * torch.logspace(0, -4, WIDTH // 2)
        encoding = torch.cat([angles.sin(), angles.cos()], dim=1)
        self.register_buffer("encoding", encoding, persistent=is_persistent)
        self.projection, self.mask_size = nn.Linear(input_size, WIDTH), mask_size
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, features, lengths):
        size = features.shape[1] if self.mask_size == "shape" else lengths.max()
        if self.mask_size == "item":
            size = int(size.item())
        is_padding = torch.arange(size, device=features.device)[None] >= lengths[:, None]
        hidden = self.projection(features) * math.sqrt(WIDTH) + self.encoding[: features.size(1)]
        return self.encoder(hidden, src_key_padding_mask=is_padding)


class Convolution(nn.Module):
    output_size = WIDTH

    def __init__(self, input_size):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv1d(input_size, WIDTH, 5, padding="same"), nn.BatchNorm1d(WIDTH), nn.GELU()
        )

    def forward(self, features, lengths):
        return self.layers(features.transpose(1, 2)).transpose(1, 2)


class PackedAttention(nn.Module):
    """Each exporter fails on a part of this: a list of lengths, `mT`, or attention."""

    output_size = WIDTH

    def __init__(self, input_size):
        super().__init__()
        self.lstm = nn.LSTM(input_size, WIDTH, batch_first=True)
        self.attention = nn.MultiheadAttention(WIDTH, 1, batch_first=True)

    def forward(self, features, lengths):
        packed = pack_padded_sequence(features, lengths.tolist(), True, enforce_sorted=False)
        hidden, _ = pad_packed_sequence(self.lstm(packed)[0], True, total_length=features.size(1))
        hidden = nn.functional.avg_pool1d(hidden.mT, 3, 1, 1).mT
        is_padding = torch.arange(hidden.size(1)) >= lengths[:, None]
        return self.attention(hidden, hidden, hidden, is_padding)[0]


class LengthBranch(Convolution):
    def forward(self, features, lengths):
        hidden = super().forward(features, lengths)
        return hidden / 2 if features.shape[1] > 2000 else hidden


class UnsupportedOperator(Convolution):
    def forward(self, features, lengths):
        return super().forward(features, lengths).sigmoid().erfinv()


class Subsampling(Convolution):
    def forward(self, features, lengths):
        return super().forward(features, lengths)[:, ::2]
