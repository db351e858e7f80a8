"""The selective pattern-block network of Kang et al.: one matcher scores a block at each position.

A design holds the network's hyperparameters, and defines its blocks, its matcher and its prior.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import BaseModel, Field, ValidationInfo, field_validator
from torch import Tensor

from mtlspeech.vowels import features
from mtlspeech.vowels.features import PAPER_BAND_COUNT, Tokens
from mtlspeech.vowels.matchers import (
    GaussianMatcher,
    Matcher,
    Moments,
    ParzenMatcher,
    TrainingBlocks,
    compute_moments,
)

PRIOR_DEGREES_OF_FREEDOM = 5  # of Student's t, whose tails allow for a speaker of atypical pitch
LOG_PITCH_JITTER = 0.22  # covers the interval between adjacent default `revoice_at` pitches


class _BaseDesign(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    rounds: int = Field(ge=0, le=100)
    """The number of times that training re-estimates the tokens' positions."""


class PaperDesign(_BaseDesign, frozen=True):
    """The paper's network, `psnn`, or its baseline, `pnn`, whose only block has all bands."""

    name: Literal["psnn", "pnn"]
    block: int = Field(ge=2, le=PAPER_BAND_COUNT)
    """The number of bands in a block."""
    kernel_width: float = Field(ge=0.01, le=1000)
    anti_reinforcement: float = Field(ge=0, le=1e6)
    first_position: float = Field(ge=0, le=1)
    """The initial position of all training tokens: 0 is the lowest, and 1 the highest."""

    @field_validator("block")
    @classmethod
    def _check_block_size(cls, block: int, info: ValidationInfo) -> int:
        if info.data.get("name") == "pnn" and block != PAPER_BAND_COUNT:
            raise ValueError(f"model=pnn requires all {PAPER_BAND_COUNT} bands; use model=psnn")
        return block

    @property
    def feature_name(self) -> str:
        return "bands19"

    @property
    def position_frequencies(self) -> Tensor:
        """The center of each position's lowest band in Hz, `[positions]`."""
        return features.compute_paper_centers()[: PAPER_BAND_COUNT - self.block + 1]

    def compute_blocks(self, tokens: Tokens) -> Tensor:
        return features.compute_paper_blocks(tokens, self.block)

    def augment_tokens(self, tokens: Tokens, generator: torch.Generator) -> list[Tokens]:
        return []

    def initialize_positions(self, tokens: Tokens) -> Tensor:
        last_position = len(self.position_frequencies) - 1
        return torch.full((tokens.token_count,), round(self.first_position * last_position))

    def apply_prior(self, log_density: Tensor, tokens: Tokens) -> Tensor:
        return log_density

    def pool_positions(self, scores: Tensor) -> Tensor:
        """Return the score of each class at its best position (the paper's equation 1)."""
        return scores.amax(dim=1)

    def fit_matcher(self, winners: TrainingBlocks, rejected: Tensor, class_count: int) -> Matcher:
        return ParzenMatcher(
            winners, rejected, class_count, self.kernel_width, self.anti_reinforcement
        )

    def load_matcher(self, tensors: Mapping[str, Tensor], class_count: int) -> Matcher:
        labels = tensors["labels"]
        winners = TrainingBlocks(tensors["reinforced"], labels, speakers=torch.zeros_like(labels))
        return self.fit_matcher(winners, tensors["rejected"], class_count)


class GaussianDesign(_BaseDesign, frozen=True):
    """Envelope blocks, Gaussian classes, and a prior on the position that depends on the pitch."""

    name: Literal["gaussian"]
    block: int = Field(ge=32, le=features.MAX_ENVELOPE_BLOCK_SIZE)
    """The number of bands in a block."""
    shapes: int = Field(ge=1, le=31)
    """The number of DCT coefficients over frequency."""
    movements: int = Field(ge=1, le=9)
    """The number of DCT coefficients over time."""
    pitch_spread: float = Field(ge=0.001, le=1000)
    """The scale of the prior, in natural logarithms of frequency."""
    evidence: float = Field(gt=0, le=100)
    """The weight of the log density against the prior: the Gaussians are overconfident."""
    revoice_at: tuple[Annotated[float, Field(ge=80, le=500)], ...] = Field(max_length=8)
    """The pitches, in Hz, of augmented tokens. A higher pitch samples the envelope less densely."""

    @property
    def feature_name(self) -> str:
        return "envelope"

    @property
    def position_frequencies(self) -> Tensor:
        """The frequency of each position's lowest band in Hz, `[positions]`."""
        return features.compute_envelope_frequencies(self.block)[: features.ENVELOPE_POSITION_COUNT]

    def compute_blocks(self, tokens: Tokens) -> Tensor:
        return features.compute_envelope_blocks(tokens, self.block, self.shapes, self.movements)

    def augment_tokens(self, tokens: Tokens, generator: torch.Generator) -> list[Tokens]:
        """Return a copy of `tokens` at a random pitch near each of `revoice_at`."""
        jitter = torch.rand(len(self.revoice_at), tokens.token_count, generator=generator) - 0.5
        pitches = torch.tensor(self.revoice_at)[:, None] * (LOG_PITCH_JITTER * jitter).exp()
        formant_scale = torch.ones(tokens.token_count)
        return [tokens.convert_voice(pitch, formant_scale) for pitch in pitches]

    def initialize_positions(self, tokens: Tokens) -> Tensor:
        return self._compute_log_prior(tokens).argmax(dim=1)

    def apply_prior(self, log_density: Tensor, tokens: Tokens) -> Tensor:
        return self.evidence * log_density + self._compute_log_prior(tokens)[..., None]

    def pool_positions(self, scores: Tensor) -> Tensor:
        """Marginalize over positions, because adjacent ones are nearly equivalent."""
        return scores.logsumexp(dim=1)

    def fit_matcher(self, winners: TrainingBlocks, rejected: Tensor, class_count: int) -> Matcher:
        moments = compute_moments(winners.blocks, winners.labels, class_count)
        return GaussianMatcher(moments, winners)

    def load_matcher(self, tensors: Mapping[str, Tensor], class_count: int) -> Matcher:
        return GaussianMatcher(Moments(*(tensors[name] for name in Moments._fields)))

    def _compute_log_prior(self, tokens: Tokens) -> Tensor:
        """Return the unnormalized log prior, `[tokens, positions]`."""
        expected_positions = features.estimate_position_from_pitch(tokens)
        offsets = torch.arange(features.ENVELOPE_POSITION_COUNT) - expected_positions[:, None]
        deviations = offsets * features.LOG_BAND_STEP / self.pitch_spread
        degrees = PRIOR_DEGREES_OF_FREEDOM
        return -(degrees + 1) / 2 * (deviations.square() / degrees).log1p()


Design = Annotated[PaperDesign | GaussianDesign, Field(discriminator="name")]


class LabeledTokens(NamedTuple):
    tokens: Tokens
    labels: Tensor
    """Class indices, `[tokens]`."""
    speakers: Tensor
    """Speaker indices from 0, `[tokens]`."""

    def select_rows(self, rows: Tensor) -> "LabeledTokens":
        return LabeledTokens(self.tokens.select_rows(rows), self.labels[rows], self.speakers[rows])


class NetworkOutput(NamedTuple):
    logits: Tensor
    """`[tokens, classes]`."""
    positions: Tensor
    """The selected position, `[tokens]`."""

    def compute_probabilities(self, temperature: float) -> Tensor:
        return (self.logits / temperature).softmax(dim=1)


@dataclass(frozen=True)
class PatternBlockNetwork:
    design: Design
    matcher: Matcher

    def __call__(self, tokens: Tokens, held_out_speakers: Tensor | None = None) -> NetworkOutput:
        return self.select_positions(self.compute_scores(tokens, held_out_speakers))

    def compute_scores(self, tokens: Tokens, held_out_speakers: Tensor | None = None) -> Tensor:
        """Return log scores, `[tokens, positions, classes]`.

        Each token is scored without the training data of its entry in `held_out_speakers`.
        """
        blocks = tokens.map_batches(self.design.compute_blocks)
        return self.design.apply_prior(self.matcher(blocks, held_out_speakers), tokens)

    def select_positions(self, scores: Tensor, speakers: Tensor | None = None) -> NetworkOutput:
        """Select the best position for each token or, given `speakers`, for each speaker."""
        rows = torch.arange(len(scores))
        if speakers is None:
            logits = self.design.pool_positions(scores)
            return NetworkOutput(logits, scores[rows, :, logits.argmax(dim=1)].argmax(dim=1))
        token_scores = scores.logsumexp(dim=2)
        speaker_scores = scores.new_zeros(int(speakers.max()) + 1, scores.shape[1])
        positions = speaker_scores.index_add(0, speakers, token_scores).argmax(dim=1)[speakers]
        return NetworkOutput(scores[rows, positions], positions)


def train_network(
    design: Design, data: LabeledTokens, class_count: int, seed: int
) -> PatternBlockNetwork:
    """Alternate between fitting the matcher and selecting each token's best position.

    The block at that position is reinforced, and the token's other blocks are rejected.
    """
    tokens, labels, speakers = data
    generator = torch.Generator().manual_seed(seed)
    rows = torch.arange(tokens.token_count)

    def compute_variant_blocks(batch: Tokens) -> Tensor:
        variants = [batch, *design.augment_tokens(batch, generator)]
        return torch.stack([design.compute_blocks(variant) for variant in variants], dim=2)

    # `[tokens, positions, variants, features]`
    variant_blocks = tokens.map_batches(compute_variant_blocks)
    blocks = variant_blocks[:, :, 0]
    position_count = blocks.shape[1]

    def fit_matcher(positions: Tensor) -> Matcher:
        winners = TrainingBlocks(variant_blocks[rows, positions], labels, speakers)
        is_rejected = torch.arange(position_count) != positions[:, None]
        rejected = blocks[is_rejected].unflatten(0, (len(rows), position_count - 1))
        return design.fit_matcher(winners, rejected, class_count)

    matcher = fit_matcher(design.initialize_positions(tokens))
    for _ in range(design.rounds if position_count > 1 else 0):
        # A token would match its stored block at the current position, so its speaker is held out.
        scores = design.apply_prior(matcher(blocks, held_out_speakers=speakers), tokens)
        matcher = fit_matcher(scores[rows, :, labels].argmax(dim=1))
    return PatternBlockNetwork(design, matcher)
