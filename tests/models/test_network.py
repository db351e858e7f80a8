import copy
import pickle

import pytest
import torch

from mtlspeech.features.extraction import pad_context
from mtlspeech.kernels import freeze_model
from tests.helpers import prepare_training

TASK, FRAME_SIZE = "emotion", 8
SMALL_FRAMES = {"tasks": f"[{TASK}]", "feat.bands": FRAME_SIZE, "feat.delta_frames": 0}
NETS = {"dense": {"net.context": 2}, "conv": {"net": "conv", "net.channels": "[2]"}}


@pytest.fixture(scope="module")
def networks(tiny):
    torch.manual_seed(0)
    return {k: prepare_training(tiny | SMALL_FRAMES | net)[2].eval() for k, net in NETS.items()}


@pytest.mark.parametrize("kind", NETS)
@pytest.mark.parametrize("lengths", [[1], [16], [17, 1, 300], [6143], [4000, 2145], [9001, 5]])
def test_frozen_network_gives_concatenated_clips_their_separate_logits(networks, kind, lengths):
    network = networks[kind]
    clips = [torch.randn(length + 2 * network.context, FRAME_SIZE) for length in lengths]
    logits = freeze_model(copy.deepcopy(network)).compute_logits(clips, TASK)
    torch.testing.assert_close(logits, [network(clip[None], TASK)[0] for clip in clips])


@pytest.mark.parametrize("kind", NETS)
def test_neighboring_clips_and_padding_change_no_logit(networks, kind):
    network, frames = networks[kind], torch.randn(30, FRAME_SIZE)
    clips = [pad_context(clip, network.context) for clip in (1e3 * frames, frames, frames[:1])]
    (expected,) = network.compute_logits(clips[1:2], TASK)
    assert len(expected) == len(frames)
    torch.testing.assert_close(network.compute_logits(clips, TASK)[1], expected, atol=1e-4, rtol=0)


def test_clip_lengths_are_rounded_to_few_batch_sizes(networks):
    network, sizes = copy.deepcopy(networks["dense"]), set()
    network.register_forward_pre_hook(lambda _, inputs: sizes.add(inputs[0].shape[1]))
    for length in range(100, 500):
        network.compute_logits([torch.zeros(length, FRAME_SIZE)], TASK)
    assert 1 < len(sizes) < 30


def test_frozen_network_can_be_pickled_and_differentiated_after_use(networks):
    frozen, frames = freeze_model(copy.deepcopy(networks["dense"])), torch.randn(20, FRAME_SIZE)
    expected = frozen.compute_logits([frames], TASK)
    unpickled = pickle.loads(pickle.dumps(frozen))
    torch.testing.assert_close(unpickled.compute_logits([frames], TASK), expected)
    frames.requires_grad_()
    gradients = (
        torch.autograd.grad(network(frames[None], TASK).sum(), frames)
        for network in (frozen, networks["dense"])
    )
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("net", "tasks_with_dropout"),
    [
        ("sprop4", {"phoneme", "emotion"}),
        ("wsprop3", {"phoneme"}),
        ("wsprop4", {"phoneme"}),
        ("wsref4", {"phoneme"}),
    ],
)
def test_w_networks_apply_dropout_to_phonemes_only(tiny, net, tasks_with_dropout):
    *_, network = prepare_training(tiny | {"net": net, "net.shared": True})
    frames = torch.randn(64, 1, 126)
    for task in network.tasks:
        expected = copy.deepcopy(network).eval()(frames, task)
        assert torch.equal(network(frames, task), expected) != (task in tasks_with_dropout)
