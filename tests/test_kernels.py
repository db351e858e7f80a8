import copy
import pickle

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from mtlspeech import kernels
from mtlspeech.kernels import (
    Linear,
    compute_sparse_linear,
    freeze_model,
    onednn_linear,
    relu_dropout,
    should_skip_zeros,
)


@pytest.fixture(autouse=True)
def _enable_cpu_kernels(monkeypatch):
    """Test the oneDNN and sparse products on every processor that has oneDNN."""
    monkeypatch.setattr(kernels, "is_amd", torch.backends.mkldnn.is_available)
    torch.manual_seed(0)


def generate_sparse_tensor(shape, density):
    return torch.randn(shape) * (torch.rand(shape) < density)


@pytest.mark.parametrize("shape", [(1, 1, 126), (333, 1, 126), (4, 50, 126)])
@pytest.mark.parametrize("density", [0, 0.01, 0.25, 1])
@pytest.mark.parametrize("kernel", [onednn_linear, compute_sparse_linear])
def test_linear_kernel_matches_torch_in_values_and_gradients(shape, density, kernel):
    operands = [generate_sparse_tensor(shape, density), torch.randn(139, 126), torch.randn(139)]
    operands = [operand.requires_grad_() for operand in operands]
    output_gradient = generate_sparse_tensor((*shape[:-1], 139), density)
    results = []
    for function in (kernel, nn.functional.linear):
        output = function(*operands)
        results.append([output, *torch.autograd.grad(output, operands, output_gradient)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_zeros_are_skipped_only_for_wide_weights_and_sparse_inputs():
    wide_weight, narrow_weight = torch.empty(512, 512), torch.empty(39, 512)
    assert should_skip_zeros(generate_sparse_tensor((600, 1, 512), 0.25), wide_weight)
    assert not should_skip_zeros(generate_sparse_tensor((600, 1, 512), 0.5), wide_weight)
    assert not should_skip_zeros(generate_sparse_tensor((600, 1, 512), 0.25), narrow_weight)


def test_initialization_is_he_normal():
    layer = Linear(800, 300)
    assert layer.weight.std().item() == pytest.approx((2 / 800) ** 0.5, rel=0.01)
    assert not layer.bias.any()
    assert Linear(8, 3, bias=False).bias is None


class DoublingLinear(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


class CustomTrunk(nn.Module):
    """Uses linear layers in the ways that replacing them could break."""

    def __init__(self):
        super().__init__()
        self.shared, self.tied = nn.Linear(8, 8), nn.Linear(8, 8, bias=False)
        self.tied.weight = self.shared.weight
        self.tied.scale = 0.5
        self.layers = nn.Sequential(self.shared, DoublingLinear(8, 8), self.shared)
        self.gru = nn.GRU(8, 8, batch_first=True)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.transformer = nn.TransformerEncoder(layer, 1)

    def forward(self, features, padding_mask=None):
        hidden, _ = self.gru(self.tied(self.layers(features)) * self.tied.scale)
        return self.transformer(hidden, src_key_padding_mask=padding_mask)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("has_hook", [False, True])  # a hook disables a Transformer's fused layer
@pytest.mark.parametrize("padding_mask", [None, torch.arange(5) >= torch.tensor([[5], [3]])])
@torch.no_grad()
def test_freezing_preserves_a_custom_trunk(has_hook, padding_mask):
    trunk, features = CustomTrunk().eval(), torch.randn(2, 5, 8)
    if has_hook:
        trunk.transformer.layers[0].linear1.register_forward_hook(lambda _, __, output: -output)
        prune.l1_unstructured(trunk.transformer.layers[0].linear2, "weight", 0.5)
    expected, parameters = trunk(features, padding_mask), dict(trunk.named_parameters())

    freeze_model(trunk)

    torch.testing.assert_close(trunk(features, padding_mask), expected)
    assert list(map(id, trunk.parameters())) == list(map(id, parameters.values()))
    assert list(dict(trunk.named_parameters())) == list(parameters)
    assert list(map(type, trunk.layers)) == [Linear, DoublingLinear, Linear]
    assert trunk.shared is trunk.layers[0] is trunk.layers[2]
    assert trunk.tied.weight is trunk.shared.weight


@pytest.mark.filterwarnings("ignore")  # torch's deprecation warnings
def test_frozen_custom_trunk_exports_to_onnx():
    trunk, features = CustomTrunk().eval(), torch.randn(2, 5, 8)
    expected = trunk(features).detach()
    freeze_model(trunk)(features)
    program = torch.onnx.export(trunk, (features,), input_names=["features"], verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    (output,) = session.run(None, {"features": features.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), expected)


def build_frozen_model():
    """Return a model whose weight is already packed."""
    model = freeze_model(nn.Sequential(nn.Linear(8, 4)))
    model(torch.zeros(1, 8))
    return model


def assert_matches_torch(model, features):
    expected = nn.functional.linear(features, model[0].weight, model[0].bias)
    torch.testing.assert_close(model(features), expected)


@pytest.mark.parametrize(
    "features",
    [
        torch.arange(8.0),
        torch.empty(0, 8),
        torch.eye(8)[:3].T.repeat(1, 2).T,
        torch.ones(1).expand(3, 8),
    ],
    ids=["vector", "empty", "transposed", "expanded"],
)
def test_frozen_layer_accepts_any_input_layout(features):
    assert_matches_torch(build_frozen_model(), features)


def test_frozen_model_can_be_copied_and_moved():
    model, features = build_frozen_model(), torch.randn(3, 8)
    assert_matches_torch(copy.deepcopy(model), features)
    assert_matches_torch(pickle.loads(pickle.dumps(model)), features)
    assert_matches_torch(model.double(), features.double())
    assert model.to("meta")(features.double().to("meta")).shape == (3, 4)


def test_frozen_model_uses_weights_that_are_loaded_later():
    model = build_frozen_model()
    model.load_state_dict(build_frozen_model().state_dict())
    assert_matches_torch(model, torch.randn(3, 8))


@torch.inference_mode()
def test_model_can_be_frozen_in_inference_mode():
    assert_matches_torch(build_frozen_model(), torch.randn(3, 8))


def test_frozen_model_works_without_the_private_operators(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    monkeypatch.setattr(kernels, "_has_packed_operators", kernels._has_packed_operators.__wrapped__)
    assert_matches_torch(build_frozen_model(), torch.randn(3, 8))


@pytest.mark.parametrize("probability", [0.001, 0.1, 0.25, 0.3, 0.5, 0.637, 0.9, 0.99])
def test_dropout_rate_scale_and_gradient(probability):
    inputs = torch.randn(2003, 1, 501, requires_grad=True)
    outputs = relu_dropout(inputs, probability)
    output_gradient = torch.randn_like(outputs)
    outputs.backward(output_gradient)

    is_positive, is_kept = inputs > 0, outputs != 0
    dropout_rate = 1 - is_kept.sum() / is_positive.sum()
    standard_error = (probability * (1 - probability) / is_positive.sum()) ** 0.5
    assert abs(dropout_rate - probability) < 4 * standard_error
    assert not (is_kept & ~is_positive).any()
    scale = is_kept / (1 - probability)
    torch.testing.assert_close(outputs, inputs * scale, rtol=1e-3, atol=0)
    torch.testing.assert_close(inputs.grad, output_gradient * scale, rtol=1e-3, atol=0)


@pytest.mark.parametrize("probability", [0.3, 0.5])
def test_dropout_is_independent_across_units_frames_and_calls(probability):
    mask, next_mask = (relu_dropout(torch.ones(4096, 128), probability) > 0 for _ in range(2))
    assert (mask.float().mean(dim=0) - (1 - probability)).abs().max() < 0.035
    unit_correlations = torch.corrcoef(torch.cat([mask, next_mask], dim=1).T.float())
    assert (unit_correlations - torch.eye(256)).abs().max() < 0.08
    adjacent_frames = torch.stack([mask[1:].flatten(), mask[:-1].flatten()]).float()
    assert torch.corrcoef(adjacent_frames)[0, 1].abs() < 0.01


def test_dropout_with_probability_zero_is_relu():
    inputs = torch.randn(50, 7)
    expected = inputs.relu()
    assert torch.equal(relu_dropout(inputs, 0.0), expected)
