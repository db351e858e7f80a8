import json
import re
import shutil
from unittest.mock import patch

import numpy as np
import pytest
import torch

from mtlspeech.errors import InputError
from mtlspeech.features.encoders import ENCODER_RESOLUTION, interpolate_frames
from mtlspeech.features.energy import normalize_gain
from tests.features.helpers import (
    RESOLUTIONS,
    build_frontend,
    build_pretrained_frontend,
    generate_clip,
    write_encoder,
)
from tests.helpers import MSPEC, PHONE_FRAMES, generate_noise, read_json, run_train

transformers = pytest.importorskip("transformers")
hub_utils = pytest.importorskip("huggingface_hub.utils")


def normalize_layers(layers):
    """Map each layer's `[1, frames, width]` to one `[frames, layers * width]`."""
    normalized = [torch.nn.functional.layer_norm(layer[0], layer.shape[-1:]) for layer in layers]
    return torch.cat(normalized, dim=1)


@torch.no_grad()
def test_whisper_matches_transformers_on_thirty_seconds(whisper):
    samples = generate_noise(30) * np.abs(np.sin(np.arange(480_000, dtype=np.float32) / 3000))
    inputs = transformers.WhisperFeatureExtractor()(
        samples, sampling_rate=16_000, return_tensors="pt"
    )
    model = transformers.WhisperModel.from_pretrained(whisper).encoder
    expected = model(inputs.input_features, output_hidden_states=True).hidden_states[2:4]
    frontend = build_pretrained_frontend("whisper", whisper)
    assert (frontend.layers, frontend.width) == ([2, 3], 384)
    assert re.fullmatch("[0-9a-f]{40}", frontend.revision)
    centered = np.pad(samples, 200, "reflect")[:-160]  # Whisper's own frames are centered
    actual = frontend.build_extractor(RESOLUTIONS).encoder(torch.from_numpy(centered)[None])
    torch.testing.assert_close(
        normalize_layers(actual), normalize_layers(expected), atol=0.01, rtol=0
    )


def test_whisper_ignores_the_content_of_padding(tmp_path):
    """Loud padding would raise the floor of the log mel energies, which follows their maximum."""
    encoder = build_frontend("whisper", tmp_path).build_extractor(RESOLUTIONS).encoder
    segment = torch.from_numpy(generate_clip(19 * 320 + 400))
    padded = torch.cat([segment, torch.from_numpy(1000 * generate_noise(0.2))])
    actual = [layer[:, :20] for layer in encoder(padded[None], torch.tensor([[20]]))]
    torch.testing.assert_close(actual, encoder(segment[None]), atol=1e-4, rtol=0)


@torch.no_grad()
def test_wav2vec2_matches_transformers_on_each_segment(wav2vec2):
    waveform = torch.from_numpy(generate_clip(9 * 16_000))
    model = transformers.Wav2Vec2Model.from_pretrained(wav2vec2)
    frontend = build_pretrained_frontend("wav2vec2", wav2vec2)
    ((features,),) = frontend.build_extractor([ENCODER_RESOLUTION])([waveform])
    assert len(features) == 449
    samples = normalize_gain([waveform])[0].numpy()
    for segment_start, start, end in ((0, 0, 230), (199, 230, 449)):
        segment = samples[segment_start * 320 :][: 249 * 320 + 400]
        inputs = transformers.Wav2Vec2FeatureExtractor()(
            segment, sampling_rate=16_000, return_tensors="pt"
        )
        layers = model(inputs.input_values, output_hidden_states=True).hidden_states[1:3]
        expected = normalize_layers(layers)[start - segment_start : end - segment_start]
        torch.testing.assert_close(features[start:end, :-1], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("resolution", RESOLUTIONS)
def test_frames_are_interpolated_at_the_centers_of_the_resolution(resolution):
    centers = torch.tensor(ENCODER_RESOLUTION.get_frame_centers(49), dtype=torch.float32)
    actual = interpolate_frames(centers[None, :, None], torch.tensor([[49]]), 16_000, resolution)
    ((spectrum,),) = MSPEC.build_extractor([resolution])([torch.zeros(16_000)])
    expected = resolution.get_frame_centers(len(spectrum)).clip(max=int(centers.max()))
    np.testing.assert_allclose(actual[0, :, 0], expected)


def test_the_adapter_is_a_weighted_mean_of_the_layers(wav2vec2):
    frontend = build_pretrained_frontend("wav2vec2", wav2vec2)
    adapter = frontend.build_adapter()
    adapter.load_state_dict({"shares": torch.tensor([1.0, 3.0]).log()})
    features = torch.tensor([[4.0] * 32 + [8.0] * 32 + [-5.0]])
    torch.testing.assert_close(adapter(features), torch.full((1, frontend.layout.size), 7.0))
    assert frontend.compute_energy(features).tolist() == [-5]


def test_a_local_encoder_is_identified_by_its_files(wav2vec2, tmp_path):
    directory = shutil.copytree(wav2vec2, tmp_path / "copy")
    frontend = build_pretrained_frontend("wav2vec2", directory)
    assert frontend.revision == build_pretrained_frontend("wav2vec2", wav2vec2).revision
    assert frontend.get_config_values()["model"] == str(directory)
    assert str(tmp_path) not in frontend.model_dump_json()
    with (directory / "model.safetensors").open("ab") as file:
        file.write(b" ")
    with pytest.raises(InputError, match="not the encoder that the model was trained on"):
        frontend.build_extractor(RESOLUTIONS)
    with pytest.raises(InputError, match="copy: the encoder could not be loaded"):
        build_pretrained_frontend("wav2vec2", directory).build_extractor(RESOLUTIONS)


@pytest.mark.parametrize("has_hub_progress_bars", [False, True])
def test_loading_restores_the_logging_settings(wav2vec2, has_hub_progress_bars, capsys):
    verbosity = transformers.logging.get_verbosity()
    if not has_hub_progress_bars:
        hub_utils.disable_progress_bars()
    try:
        build_pretrained_frontend("wav2vec2", wav2vec2).build_extractor(RESOLUTIONS)
        assert hub_utils.are_progress_bars_disabled() != has_hub_progress_bars
    finally:
        hub_utils.enable_progress_bars()
    assert transformers.logging.get_verbosity() == verbosity != transformers.logging.ERROR
    assert transformers.logging.is_progress_bar_enabled()
    assert not capsys.readouterr().err


def test_errors_name_the_invalid_setting(tiny, wav2vec2, tmp_path):
    def get_error(overrides):
        encoder_overrides = {"feat": "wav2vec2", "feat.model": wav2vec2}
        result = run_train(tmp_path / "run", tiny | encoder_overrides | overrides)
        assert result.status == 1
        return result.err

    assert "is wav2vec2, but feat=whisper requires whisper" in get_error({"feat": "whisper"})
    assert "has layers 1 to 3" in get_error({"feat.layers": "[4]"})
    assert "should contain an encoder's config.json" in get_error({"feat.model": tmp_path})
    assert "~/absent: no such directory" in get_error({"feat.model": "~/absent"})
    assert "feat.bands: is for mspec" in get_error({"feat.bands": 80})
    with patch("mtlspeech.features.pretrained.find_spec", return_value=None):
        assert "pip install '.[pretrained]'" in get_error({})
    with patch("huggingface_hub.hf_hub_download", side_effect=ConnectionError("no route")):
        assert "feat.model=DIRECTORY" in get_error({"feat.model": "owner/encoder"})


@pytest.mark.parametrize("name", ["whisper", "wav2vec2"])
@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_a_stored_config_cannot_select_an_attention_kernel(name, key, tmp_path):
    config_path = write_encoder(name, tmp_path) / "config.json"
    config_path.write_text(json.dumps(read_json(config_path) | {key: "flash_attention_2"}))
    extractor = build_pretrained_frontend(name, tmp_path).build_extractor([PHONE_FRAMES])
    assert extractor.encoder.model.config._attn_implementation == "sdpa"
