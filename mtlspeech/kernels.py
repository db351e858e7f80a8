"""Fast CPU kernels: oneDNN and sparse linear layers, and a fused ReLU and dropout."""

import platform
from functools import cache
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

AnyModule = TypeVar("AnyModule", bound=nn.Module)

PACKING_ROW_COUNT = 128  # the batch size for which oneDNN chooses a weight's layout
# Outside these limits, finding the zeros costs more than skipping them saves.
MAX_SPARSE_DENSITY = 0.3
MIN_SPARSE_WIDTH = 384
MIN_SPARSE_ROWS = 512
TILE_COLUMNS = 64  # this many columns of the dense factor fit in the L2 cache
PROBABILITY_STEPS = 1 << 16  # a dropout probability is rounded to a multiple of its inverse


class _PackedWeight(NamedTuple):
    source_version: tuple[int, int]
    tensor: Tensor


class Linear(nn.Linear):
    """`nn.Linear` with He initialization, which uses the processor's fastest matrix product."""

    is_frozen = False
    _packed_weight: _PackedWeight | None = None

    def reset_parameters(self) -> None:
        if self.weight.is_meta:  # initializing on this device takes a second of imports
            return
        nn.init.kaiming_normal_(self.weight, nonlinearity="relu")
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        if not _should_use_cpu_kernels(input):
            return super().forward(input)
        if should_skip_zeros(input, self.weight):
            return compute_sparse_linear(input, self.weight, self.bias)
        if self._can_use_packed_weight(input):
            linear = torch.ops.mkldnn._linear_pointwise  # what `torch.compile` uses when freezing
            return cast(Tensor, linear(input, self._get_packed_weight(), self.bias, "none", [], ""))
        return onednn_linear(input, self.weight, self.bias)

    def _can_use_packed_weight(self, input: Tensor) -> bool:
        return (
            self.is_frozen
            and not any(t is not None and t.requires_grad for t in (input, self.weight, self.bias))
            and input.dtype == self.weight.dtype == torch.float32
            and _has_packed_operators()
        )

    def _get_packed_weight(self) -> Tensor:
        """Return the weight in oneDNN's layout, packing it again if it was moved or modified."""
        weight = self.weight
        version = weight.data_ptr(), 0 if weight.is_inference() else weight._version
        if self._packed_weight is None or self._packed_weight.source_version != version:
            tensor = torch.ops.mkldnn._reorder_linear_weight(weight, PACKING_ROW_COUNT)
            self._packed_weight = _PackedWeight(version, tensor)
        return self._packed_weight.tensor

    def __getstate__(self) -> dict[str, Any]:
        """Omit the packed weight, because oneDNN's tensors cannot be pickled or copied."""
        return {**vars(self), "_packed_weight": None}


def freeze_model(model: AnyModule) -> AnyModule:
    """Prepare `model` for inference in place, and return it.

    Each `nn.Linear` submodule, but no subclass, is replaced by a `Linear` with the same parameters.
    That packs its weight for oneDNN on first use, which saves a third of the time on a short clip.
    """
    convert_linear = cache(_convert_linear)  # a layer that has two names remains one layer
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if name and type(module) is nn.Linear:
            model.set_submodule(name, convert_linear(module))
    for module in model.modules():
        if isinstance(module, Linear):
            module.is_frozen = True
    return model.eval().requires_grad_(False)


def _convert_linear(source: nn.Linear) -> Linear:
    """Return a `Linear` that shares the parameters, buffers, hooks and attributes of `source`."""
    layer = Linear(source.in_features, source.out_features, device="meta")
    vars(layer).update(vars(source))
    return layer


def _should_use_cpu_kernels(input: Tensor) -> bool:
    is_tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    if torch.compiler.is_exporting() or is_tracing or not (input.is_cpu and is_amd()):
        return False
    return not input.is_nested and input.numel() > 0


@cache
def _has_packed_operators() -> bool:
    """Return whether torch has these private operators, which a release may remove."""
    names = "_linear_pointwise", "_reorder_linear_weight"
    return all(hasattr(torch.ops.mkldnn, name) for name in names)


@cache
def is_amd() -> bool:
    """Return whether to prefer oneDNN to torch's default, MKL, which can be half as fast on AMD.

    The two round differently, so the choice is a fixed rule and not a benchmark.
    """
    return torch.backends.mkldnn.is_available() and "AMD" in get_processor_name()


def get_processor_name() -> str:
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.processor())


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` as a 1 x 1 channels-last convolution, the public route to oneDNN."""
    output_size, input_size = weight.shape
    image = input.reshape(1, 1, -1, input.shape[-1]).permute(0, 3, 1, 2)
    kernel = weight.view(output_size, 1, 1, input_size).permute(0, 3, 1, 2)
    # Dilation has no effect on a 1 x 1 kernel, but makes torch use oneDNN with a single thread too.
    output = nn.functional.conv2d(image, kernel, bias, dilation=2)
    return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], output_size)


def should_skip_zeros(input: Tensor, weight: Tensor) -> bool:
    """Return whether the sparse product is faster, estimating the density from about 32 rows."""
    if min(weight.shape) < MIN_SPARSE_WIDTH or input.dtype != torch.float32:
        return False
    row_count = input.numel() // weight.shape[1]
    if row_count < MIN_SPARSE_ROWS or row_count * max(weight.shape) >= 1 << 31:  # int32 indices
        return False
    sample = input.detach().flatten(end_dim=-2)[:: row_count // 32 + 1].numpy()
    return bool(np.mean(sample != 0) <= MAX_SPARSE_DENSITY)


def compute_sparse_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` on the CPU, for an input and an output gradient that are mostly zeros."""
    if bias is None:
        bias = weight.new_zeros(len(weight))
    output: Tensor = _SparseLinear.apply(input.flatten(end_dim=-2), weight, bias)
    return output.view(*input.shape[:-1], len(weight))


class _SparseLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(input, weight)
        return _compute_sparse_product(_convert_to_csr(input), weight.T).add_(bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        input, weight = ctx.saved_tensors
        sparse_gradient = _convert_to_csr(gradient)
        return (
            _compute_sparse_product(sparse_gradient, weight),
            _compute_sparse_product(sparse_gradient.T.tocsr(), input),
            gradient.sum(dim=0),
        )


def _convert_to_csr(matrix: Tensor) -> csr_array:
    """Return `matrix` in CSR format, several times as fast as scipy or torch converts it."""
    height, width = matrix.shape
    values = matrix.detach().numpy().ravel()
    indices = np.flatnonzero(values != 0)
    row_starts = np.searchsorted(indices, np.arange(height + 1) * width).astype(np.int32)
    int32_indices = indices.astype(np.int32)
    columns = int32_indices - int32_indices // width * width  # numpy vectorizes `//` but not `%`
    return csr_array((values.take(indices), columns, row_starts), matrix.shape)


def _compute_sparse_product(sparse: csr_array, dense: Tensor) -> Tensor:
    """Return `sparse @ dense`. Each row is a weighted sum of rows of `dense`: an embedding bag."""
    values, columns, starts = map(torch.from_numpy, (sparse.data, sparse.indices, sparse.indptr))
    product = dense.new_empty(sparse.shape[0], dense.shape[1])
    for first_column in range(0, dense.shape[1], TILE_COLUMNS):
        tile = slice(first_column, first_column + TILE_COLUMNS)
        table = dense.detach()[:, tile].contiguous()
        product[:, tile] = embedding_bag(
            columns, table, starts[:-1], mode="sum", per_sample_weights=values
        )
    return product


def relu_dropout(input: Tensor, probability: float) -> Tensor:
    """Compute `F.dropout(F.relu(input), probability)`, with masks seeded by torch's generator.

    An `input` that requires no gradient may be overwritten.
    """
    keep_steps = max(1, round((1 - probability) * PROBABILITY_STEPS))
    if keep_steps == PROBABILITY_STEPS:
        return input.relu() if input.requires_grad else input.relu_()
    if not input.is_cpu:  # dropout is already a fused kernel on a GPU
        return nn.functional.dropout(input.relu(), probability)
    output: Tensor = _ReluDropout.apply(input, keep_steps)
    return output


def _sample_mask(shape: torch.Size, keep_steps: int) -> Tensor:
    """Return independent uint8 bits that are 1 with probability `keep_steps / PROBABILITY_STEPS`.

    OR with a uniform bit maps a probability p to (1 + p) / 2, and AND maps it to p / 2. The binary
    digits of the probability, least significant first, select the operations; 0.5 needs only one.
    """
    generator = np.random.SFC64(torch.randint(1 << 62, (2,)).numpy())  # much faster than torch's
    words = np.zeros(-(-shape.numel() // 64), dtype=np.uint64)
    for digit in reversed(f"{keep_steps:016b}".rstrip("0")):
        random_words = generator.random_raw(len(words))
        words = words | random_words if digit == "1" else words & random_words
    bits = np.unpackbits(words.view(np.uint8), count=shape.numel())
    return torch.from_numpy(bits).view(shape)


class _ReluDropout(torch.autograd.Function):
    """Saves no mask, because a unit has a gradient exactly when its output is positive."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, keep_steps: int) -> Tensor:
        ctx.scale = PROBABILITY_STEPS / keep_steps
        output = _sample_mask(input.shape, keep_steps).to(input.dtype)
        output.mul_(ctx.scale).mul_(input).relu_()
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (output,) = ctx.saved_tensors
        return torch.ops.aten.threshold_backward(gradient, output, 0).mul_(ctx.scale), None
