import numpy as np
import pytest
import torch

from mtlspeech.features import extraction
from mtlspeech.features.energy import SpeechBandEnergy, normalize_gain
from tests.helpers import generate_noise


@pytest.fixture(params=["single", "padded"])
def normalized(request, monkeypatch):
    """Clips by name, after one `normalize_gain` call. Most share a batch with a longer clip."""
    if request.param == "padded":
        monkeypatch.setattr(extraction, "UNPADDED_DEVICE_TYPES", ())
    sound, click = generate_noise(1.5) / 10, np.zeros(100_000, np.float32)
    click[80_000:80_200] = 3 * generate_noise(1)[:200]
    clips = {
        "sound": sound + 0.2,
        "longer_sound": generate_noise(2),
        "sound_and_click": np.concatenate([sound, click]),
        "steady_noise": generate_noise(5),
        "silence": np.zeros(5, np.float32),
    }
    waveforms = [torch.from_numpy(samples) for samples in clips.values()]
    return dict(zip(clips, normalize_gain(waveforms), strict=True))


def test_gain_ignores_offsets_pauses_and_clicks(normalized):
    assert normalized["sound"].mean() == pytest.approx(0, abs=1e-5)
    assert normalized["sound"].std() == pytest.approx(0.1, rel=0.1)
    assert normalized["sound_and_click"][:24_000].std() == pytest.approx(0.1, rel=0.1)


def test_steady_noise_and_silence_are_not_amplified(normalized):
    assert normalized["steady_noise"].std() < 1e-3
    assert normalized["silence"].tolist() == [0] * 5


@pytest.mark.parametrize(("amplitude", "expected_db"), [(1, 0), (0.01, -40)])
def test_speech_band_energy_is_in_db_of_full_scale(amplitude, expected_db):
    sine = amplitude * torch.sin(2 * torch.pi * 1000 * torch.arange(8000) / 16_000)
    (energies_db,) = SpeechBandEnergy()([sine])
    assert energies_db.tolist() == pytest.approx([expected_db] * 24, abs=0.05)
