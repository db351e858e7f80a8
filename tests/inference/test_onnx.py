import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from mtlspeech import InputError
from mtlspeech.features.base import FeatureLayout
from mtlspeech.features.frames import Resolution
from mtlspeech.inference.onnx import DOMAIN, OPSET, export_trunk
from mtlspeech.kernels import freeze_model
from mtlspeech.models.network import ChunkFrames, find_chunk_starts
from mtlspeech.models.trunks.base import TrunkSpec
from mtlspeech.models.trunks.custom import CustomTrunk
from mtlspeech.registry import ComponentSpec

pytestmark = pytest.mark.filterwarnings("ignore")  # as `export_onnx` does
INPUT_SIZE = 6
RESOLUTION = Resolution(window_ms=400, hop_ms=400)
CHUNK_FRAMES = ChunkFrames.from_resolution(RESOLUTION)  # 100, and up to 149
CALLER = f"""
<ir_version: 10, opset_import: ["": {OPSET}, "{DOMAIN}": 1]>
caller (float[1, time, {INPUT_SIZE}] features) => (float[1, time, size] hidden) {{
    chunk_frames = Constant <value_int = {CHUNK_FRAMES.regular}> ()
    max_frames = Constant <value_int = {CHUNK_FRAMES.maximum}> ()
    hidden = {DOMAIN}.Trunk (features, chunk_frames, max_frames)
}}
"""


def build_trunk(class_name, **args):
    torch.manual_seed(0)
    spec = ComponentSpec(target=f"tests.inference.trunks.{class_name}", args=args)
    trunk = CustomTrunk.from_spec(TrunkSpec(FeatureLayout(INPUT_SIZE), [], custom_trunk=spec))
    return freeze_model(trunk)


@pytest.mark.parametrize(
    ("class_name", "args"),
    [
        ("Recurrent", {}),
        ("Recurrent", {"cell": "LSTM"}),
        ("Recurrent", {"is_packed": True}),
        ("Recurrent", {"cell": "LSTM", "is_packed": True, "is_sorted": True}),
        ("Attention", {"max_length": 500}),
        ("Attention", {"mask_size": "max", "is_persistent": False}),
        ("Attention", {"mask_size": "item"}),
        ("PackedAttention", {}),
        ("Convolution", {}),
    ],
    ids=str,
)
def test_function_matches_module_on_each_chunk(class_name, args, capfd):
    trunk, model = build_trunk(class_name, **args), onnx.parser.parse_model(CALLER)
    model.functions.append(export_trunk(trunk, "Trunk", CHUNK_FRAMES.maximum))
    assert torch.backends.mha.get_fastpath_enabled()
    assert capfd.readouterr() == ("", "")
    onnx.checker.check_model(model)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for frame_count in (1, 3, 49, 100, 149, 150, 249, 250, 333):
        features = torch.randn(1, frame_count, INPUT_SIZE)
        chunks = features.tensor_split(find_chunk_starts(frame_count, RESOLUTION), dim=1)
        expected = torch.cat([trunk(chunk, None, 0, None) for chunk in chunks], dim=1)
        (actual,) = session.run(None, {"features": features.numpy()})
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("class_name", "cause"),
    [
        ("LengthBranch", "traced on 50 frames, gives other outputs than forward on 6000"),
        ("UnsupportedOperator", "aten::erfinv"),
    ],
)
def test_export_error_names_class_and_cause(class_name, cause, capfd):
    with pytest.raises(InputError, match=f"{class_name}: cannot be exported; .*{cause}"):
        export_trunk(build_trunk(class_name), "Trunk", max_frames=6000)
    assert capfd.readouterr() == ("", "")


def test_batch_may_have_padding_after_its_longest_utterance():
    trunk, features = build_trunk("Recurrent", is_packed=True), torch.randn(2, 9, INPUT_SIZE)
    hidden = trunk(features, torch.arange(9) < torch.tensor([[4], [8]]), 0, None)
    assert hidden.shape == (2, 9, trunk.output_size)
    torch.testing.assert_close(hidden[:1, :4], trunk(features[:1, :4], None, 0, None))
