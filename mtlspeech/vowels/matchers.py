"""Matchers: class-conditional density models of blocks.

A matcher maps `[tokens, positions, features]` blocks to `[tokens, positions, classes]` log
densities, up to a constant. Given `held_out_speakers`, `[tokens]`, it scores each token without
that speaker's training blocks. Speakers are not saved, so a loaded matcher cannot hold one out.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

MAX_KERNELS_PER_BATCH = 1 << 20  # fits in the CPU cache
MAX_BLOCKS_PER_BATCH = 1024
NO_SPEAKER = -1
POOLED_COVARIANCE_WEIGHT = 150  # in tokens
COVARIANCE_RIDGE = 0.02  # relative to the mean variance
MIN_DURATION_DENSITY = 4e-3  # about the density at 4 standard deviations


class TrainingBlocks(NamedTuple):
    """The winning block of each training token."""

    blocks: Tensor
    """`[tokens, variants, features]`. Variant 0 is the original, and the others are augmented."""
    labels: Tensor
    """Class indices, `[tokens]`."""
    speakers: Tensor
    """Speaker indices, `[tokens]`."""


@dataclass(frozen=True)
class ParzenMatcher:
    """A probabilistic neural network (Specht 1990): a Gaussian kernel on each training block."""

    reinforced: TrainingBlocks
    rejected: Tensor
    """The other blocks of the same tokens, `[tokens, positions - 1, features]`."""
    class_count: int
    kernel_width: float
    anti_reinforcement: float

    def __call__(self, blocks: Tensor, held_out_speakers: Tensor | None = None) -> Tensor:
        """Return the log of each class's density times P(reinforced | block)."""
        log_density = self._compute_log_density(self.reinforced.blocks, blocks, held_out_speakers)
        if not (self.anti_reinforcement and self.rejected.numel()):
            return log_density
        rejected_log_density = self._compute_log_density(self.rejected, blocks, held_out_speakers)
        log_reinforced = log_density.logsumexp(dim=-1, keepdim=True)
        log_rejected = rejected_log_density.logsumexp(dim=-1, keepdim=True)
        log_total = log_reinforced.logaddexp(log_rejected + math.log(self.anti_reinforcement))
        return log_density + log_reinforced - log_total

    def state_dict(self) -> dict[str, Tensor]:
        blocks, labels, _ = self.reinforced
        return {"reinforced": blocks, "labels": labels, "rejected": self.rejected}

    def _compute_log_density(
        self, stored_blocks: Tensor, blocks: Tensor, held_out_speakers: Tensor | None
    ) -> Tensor:
        _, labels, speakers = self.reinforced
        if held_out_speakers is None:
            held_out_speakers = torch.full((len(blocks),), NO_SPEAKER)
        queries = blocks / self.kernel_width
        # -|q - c|^2 / 2 = q.c - |c|^2 / 2 - |q|^2 / 2, and the last term leaves the kernel sum.
        class_scores = []
        for label in range(self.class_count):
            centers = stored_blocks[labels == label].flatten(0, 1) / self.kernel_width
            center_speakers = speakers[labels == label].repeat_interleave(stored_blocks.shape[1])
            offsets = -centers.square().sum(dim=1) / 2
            batch_size = max(1, MAX_KERNELS_PER_BATCH // (len(centers) * blocks.shape[1]))
            log_means = []
            for batch, batch_speakers in zip(
                queries.split(batch_size), held_out_speakers.split(batch_size), strict=True
            ):
                is_included = (batch_speakers[:, None] != center_speakers)[:, None]
                log_kernels = (batch @ centers.T).add_(offsets.where(is_included, -torch.inf))
                log_means.append(log_kernels.logsumexp(dim=-1) - is_included.sum(dim=-1).log())
            class_scores.append(torch.cat(log_means))
        return torch.stack(class_scores, dim=-1) - queries.square().sum(dim=-1, keepdim=True) / 2


class Moments(NamedTuple):
    """Sufficient statistics of each class. They are additive, so a speaker's can be subtracted."""

    tokens: Tensor
    """Token counts, `[classes]`."""
    sums: Tensor
    """`[classes, features]`."""
    products: Tensor
    """Sums of outer products, `[classes, features, features]`."""


def compute_moments(blocks: Tensor, labels: Tensor, class_count: int) -> Moments:
    """Return the moments of `[tokens, variants, features]` blocks. Each token has a weight of 1."""
    class_blocks = [blocks[labels == label].flatten(0, 1).double() for label in range(class_count)]
    variant_count = blocks.shape[1]
    return Moments(
        tokens=labels.bincount(minlength=class_count).double(),
        sums=torch.stack([rows.sum(dim=0) for rows in class_blocks]) / variant_count,
        products=torch.stack([rows.T @ rows for rows in class_blocks]) / variant_count,
    )


@dataclass(frozen=True)
class GaussianMatcher:
    """A Gaussian for each class, its covariance shrunk toward the pooled one (Friedman 1989).

    The last feature of a block must be the token's duration.
    """

    moments: Moments
    training_blocks: TrainingBlocks | None = None

    def __call__(self, blocks: Tensor, held_out_speakers: Tensor | None = None) -> Tensor:
        if held_out_speakers is None or self.training_blocks is None:
            return _compute_gaussian_log_density(self.moments, blocks)
        stored_blocks, labels, speakers = self.training_blocks
        class_count = len(self.moments.tokens)
        log_density = torch.empty(*blocks.shape[:2], class_count)
        for speaker in held_out_speakers.unique():
            stored_rows, rows = speakers == speaker, held_out_speakers == speaker
            held_out = compute_moments(stored_blocks[stored_rows], labels[stored_rows], class_count)
            remaining = Moments(*map(torch.sub, self.moments, held_out))
            log_density[rows] = _compute_gaussian_log_density(remaining, blocks[rows])
        return log_density

    def state_dict(self) -> dict[str, Tensor]:
        return self.moments._asdict()


Matcher = ParzenMatcher | GaussianMatcher


def _compute_gaussian_log_density(moments: Moments, blocks: Tensor) -> Tensor:
    counts = moments.tokens[:, None, None]
    means = moments.sums / moments.tokens[:, None]
    scatters = moments.products - counts * means[:, :, None] * means[:, None]
    pooled = scatters.sum(dim=0) / counts.sum()
    pooled.diagonal().add_(COVARIANCE_RIDGE * pooled.diagonal().mean() + 1e-9)
    weight = POOLED_COVARIANCE_WEIGHT
    cholesky = torch.linalg.cholesky((scatters + weight * pooled) / (counts + weight))
    identity = torch.eye(len(pooled), dtype=torch.float64)
    whitening = torch.linalg.solve_triangular(cholesky, identity, upper=False).mT.float()
    means = means.float()

    log_densities = []
    for batch in blocks.flatten(0, 1).split(MAX_BLOCKS_PER_BATCH):
        whitened = (batch - means[:, None]) @ whitening
        terms = -whitened.square() / 2 + whitening.diagonal(dim1=1, dim2=2).log()[:, None]
        # The last term is log p(duration | other features). Its floor keeps an outlier, such as a
        # sustained vowel, from determining the class.
        duration_term = terms[..., -1].logaddexp(torch.tensor(math.log(MIN_DURATION_DENSITY)))
        log_densities.append((terms[..., :-1].sum(dim=-1) + duration_term).T)
    return torch.cat(log_densities).view(*blocks.shape[:2], -1)
