"""One ONNX graph from a waveform to every task's output. A custom trunk is exported apart."""

import io
import json
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from copy import deepcopy
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import FunctionProto
from torch import Tensor, nn

from mtlspeech.corpora.audio import SAMPLE_RATE
from mtlspeech.errors import InputError
from mtlspeech.features.extraction import pad_context
from mtlspeech.models.model import Model
from mtlspeech.models.network import ChunkFrames, Network
from mtlspeech.models.trunks.custom import CustomTrunk

DOMAIN, OPSET = "mtlspeech", 20
EXAMPLE_FRAMES = 50
EXAMPLE_SECONDS = 12  # several of an encoder's windows, or the graph would assume one
CHECKED_FRAME_COUNTS = (1, 2, 37, 1000)
TOLERANCE = 0.01  # of the largest output
SEQUENCE_LENGTHS_INPUT = 4  # of the operators RNN, GRU and LSTM

# It cuts `[1, time, input_size]` features at the frames of `find_chunk_starts`.
FUNCTION_TEMPLATE = f"""
<domain: "{DOMAIN}", opset_import: ["": {OPSET}]>
Trunk (all_features, chunk_frames, max_frames) => (all_hidden) {{
    zero = Constant <value_int = 0> ()
    one = Constant <value_ints = [1]> ()
    frame_count = Shape <start = 1, end = 2> (all_features)
    max_remainder = Sub (max_frames, chunk_frames)
    difference = Sub (frame_count, max_remainder)
    limits = Max (difference, one)
    limit = Squeeze (limits)
    starts = Range (zero, limit, chunk_frames)
    remainders = Sub (frame_count, starts)
    is_last = LessOrEqual (remainders, max_frames)
    sizes = Where (is_last, remainders, chunk_frames)
    chunks = SplitToSequence <axis = 1> (all_features, sizes)
    outputs = SequenceMap (chunks)
    all_hidden = ConcatFromSequence <axis = 1> (outputs)
}}
"""


class TrunkCall(nn.Module):
    """Replaces a custom trunk while the complete graph is traced, and calls its function."""

    def __init__(self, function_name: str, output_size: int, chunk_frames: ChunkFrames) -> None:
        super().__init__()
        self.operator, self.output_size = f"{DOMAIN}::{function_name}", output_size
        self.chunk_frames = chunk_frames

    def forward(self, features: Tensor, *_: object) -> Tensor:
        inputs = features, *map(torch.tensor, self.chunk_frames)
        shape = 1, features.shape[1], self.output_size
        return torch.onnx.ops.symbolic(
            self.operator, inputs, dtype=features.dtype, shape=shape, version=1
        )


class UnpaddedTrunk(nn.Module):
    def __init__(self, trunk: CustomTrunk) -> None:
        super().__init__()
        self.module = trunk.module
        self.eval()

    def forward(self, features: Tensor) -> Tensor:
        """Map `[1, time, input_size]` to `[1, time, output_size]`."""
        lengths = torch.ones_like(features[..., 0], dtype=torch.long).sum(dim=1)
        hidden: Tensor = self.module(features, lengths)
        return hidden


def export_trunk(trunk: CustomTrunk, function_name: str, max_frames: int) -> onnx.FunctionProto:
    """Return a function that is verified on chunks of up to `max_frames`, or raise `InputError`."""
    module, errors = UnpaddedTrunk(trunk), []
    generator = torch.Generator().manual_seed(0)
    example, *checks = (
        torch.randn(1, frame_count, trunk.input_size, generator=generator)
        for frame_count in (EXAMPLE_FRAMES, *CHECKED_FRAME_COUNTS, max_frames)
    )
    for export_module in (_export_with_torchscript, _export_with_dynamo):
        try:
            with _disable_fused_attention(), _suppress_output():
                model = export_module(module, example)
            _verify_outputs(model, module, [example, *checks])
        except Exception as error:  # the user's code, the exporters and the runtime raise any type
            errors.append(error)
        else:
            return _build_function(model.graph, function_name)
    cause = str(errors[0]).strip().partition("\n")[0]
    raise InputError(
        f"net._target_={trunk.target}: cannot be exported; {cause:.200}",
        hint="forward should use operators that ONNX has, and not branch on lengths or values",
    ) from errors[0]


@contextmanager
def _disable_fused_attention() -> Iterator[None]:
    """ONNX has no operators for the fast path of `nn.MultiheadAttention`."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


@contextmanager
def _suppress_output() -> Iterator[None]:
    """The exporters print warnings, and a failed attempt's graph, from both Python and C++."""
    with ExitStack() as stack:
        null_file = stack.enter_context(Path(os.devnull).open("w", encoding="utf-8"))
        stack.enter_context(redirect_stderr(null_file))
        for descriptor in (1, 2):
            stack.callback(os.close, original := os.dup(descriptor))
            stack.callback(os.dup2, original, descriptor)
            os.dup2(null_file.fileno(), descriptor)
        yield


def _export_with_torchscript(module: nn.Module, example: Tensor) -> onnx.ModelProto:
    """This exporter handles recurrent layers and packing, but takes `.item()` for a constant."""
    file: Any = io.BytesIO()
    transposed = property(lambda tensor: tensor.transpose(-2, -1))  # it has no conversion of `mT`
    with patch.multiple(Tensor, unflatten=_unflatten_by_reshaping, mT=transposed):
        torch.onnx.export(
            module,
            (example,),
            file,
            input_names=["features"],
            dynamic_axes={"features": {1: "time"}},
            opset_version=OPSET,
            dynamo=False,
        )
    model = onnx.load_from_string(file.getvalue())
    for node in model.graph.node:
        if node.op_type in ("RNN", "GRU", "LSTM"):  # `lengths.tolist()` would be a constant
            node.input[SEQUENCE_LENGTHS_INPUT] = ""
    return model


def _unflatten_by_reshaping(tensor: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """The exporter gives `unflatten` the example's shape, which would fix attention's length."""
    dim %= tensor.ndim
    return tensor.reshape(*tensor.shape[:dim], *sizes, *tensor.shape[dim + 1 :])


def _export_with_dynamo(module: nn.Module, example: Tensor) -> onnx.ModelProto:
    return export_graph(module, example, input_names=["features"], dynamic_shapes=({1: "time"},))


def export_graph(module: nn.Module, example: Tensor, **options: Any) -> onnx.ModelProto:
    """Export through `torch.export`, with the `options` of `torch.onnx.export`."""
    program = torch.onnx.export(module, (example,), opset_version=OPSET, verbose=False, **options)
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    model: onnx.ModelProto = program.model_proto
    return model


def _verify_outputs(model: onnx.ModelProto, module: nn.Module, inputs: list[Tensor]) -> None:
    """Raise `ValueError` unless they match on each input that the module itself accepts."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors are raised too
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    for index, features in enumerate(inputs):
        try:
            expected = module(features).numpy()
        except (AssertionError, IndexError, RuntimeError, ValueError):
            if index == 0:
                raise
            continue  # as beyond the end of a table of positions
        prefix = f"the graph, traced on {EXAMPLE_FRAMES} frames,"
        try:
            (actual,) = session.run(None, {"features": features.numpy()})
        except Exception as error:  # onnxruntime's errors have no other common base
            raise ValueError(f"{prefix} fails on {features.shape[1]}: {error}") from error
        tolerance = TOLERANCE * np.abs(expected).max()
        if actual.shape != expected.shape or not np.allclose(actual, expected, 0, tolerance):
            raise ValueError(f"{prefix} gives other outputs than forward on {features.shape[1]}")


def _build_function(graph: onnx.GraphProto, name: str) -> onnx.FunctionProto:
    body = onnx.compose.add_prefix_graph(graph, "trunk/")
    del body.value_info[:]  # the inferred shapes can have the example's length
    for value in (*body.input, *body.output):
        value.type.tensor_type.ClearField("shape")
    function = onnx.parser.parse_function(FUNCTION_TEMPLATE)
    function.name = name
    (map_node,) = (node for node in function.node if node.op_type == "SequenceMap")
    map_node.attribute.append(onnx.helper.make_attribute("body", body))
    return function


class WaveformModel(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.task_types, self.frontend = model.card.task_types, model.card.frontend
        self.context = model.networks[0].context
        self.extractor = model.build_extractor(list(self.task_types))
        self.trunk_functions: list[FunctionProto] = []
        networks: dict[str, Network] = {}
        for network in model.networks:
            networks |= self._replace_custom_trunk(network)
        self.networks = nn.ModuleList(networks[task] for task in self.task_types)

    def forward(self, waveform: Tensor) -> tuple[Tensor, ...]:
        """Map `[samples]` at 16 kHz to each task's output."""
        outputs = []
        by_task = zip(self.task_types, self.extractor([waveform]), self.networks, strict=True)
        for task, (features,), network in by_task:
            logits = network(pad_context(features, self.context)[None], task)[0]
            energies = self.frontend.compute_energy(features)
            outputs += self.task_types[task].compute_outputs([logits], [energies])
        return tuple(outputs)

    def _replace_custom_trunk(self, network: Network) -> dict[str, Network]:
        """Return the network to trace for each task. A custom trunk joins `trunk_functions`."""
        if not isinstance(trunk := network.trunk, CustomTrunk):
            return dict.fromkeys(network.tasks, network)
        name = f"Trunk{len(self.trunk_functions)}"
        chunk_frames = {
            task: ChunkFrames.from_resolution(self.task_types[task].resolution)
            for task in network.tasks
        }
        max_frames = max(frames.maximum for frames in chunk_frames.values())
        self.trunk_functions.append(export_trunk(trunk, name, max_frames))
        return {  # the memo makes each copy refer to a `TrunkCall` instead
            task: deepcopy(network, {id(trunk): TrunkCall(name, trunk.output_size, frames)})
            for task, frames in chunk_frames.items()
        }


def export_onnx(model: Model) -> bytes:
    """Return the serialized graph, with the classes and frame rates in its metadata."""
    task_types = model.card.task_types
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # torch's own deprecations
        module = WaveformModel(model).eval()
        graph = export_graph(
            module,
            torch.zeros(EXAMPLE_SECONDS * SAMPLE_RATE),
            input_names=["waveform"],
            output_names=list(task_types),
            dynamic_shapes=({0: "samples"},),
        )
    graph.functions.extend(module.trunk_functions)
    metadata = {
        "sample_rate": SAMPLE_RATE,
        "classes": {task: type_.output_names for task, type_ in task_types.items()},
        "frames": {task: type_.resolution.model_dump() for task, type_ in task_types.items()},
        "licences": {corpus.name: corpus.licence for corpus in model.card.corpora},
        "synthetic": model.card.synthetic,
    }
    for key, value in metadata.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    content: bytes = graph.SerializeToString()
    return content
