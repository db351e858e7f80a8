import os

import numpy as np
import pytest
import soundfile
import soxr

from mtlspeech.corpora.audio import convert_array, read_audio, read_duration
from mtlspeech.corpora.corpus import Span
from mtlspeech.errors import InputError
from tests.helpers import generate_noise, write_audio, write_text


def generate_tone(rate):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(rate // 2) / rate)


@pytest.mark.parametrize(
    ("rate", "container"), [(16_000, "NIST"), (8000, "WAV"), (44_100, "FLAC"), (48_000, "AIFF")]
)
def test_audio_is_converted_to_16_khz_mono(tmp_path, rate, container):
    stereo = np.stack([2 * generate_tone(rate), 0 * generate_tone(rate)], axis=1)
    path = write_audio(tmp_path / "a.wav", stereo, rate, format=container)
    assert read_duration(path) == 0.5
    np.testing.assert_allclose(
        read_audio(path)[200:-200], generate_tone(16_000)[200:-200], atol=1e-3
    )


@pytest.mark.parametrize("container", ["NIST", "WAV", "FLAC", "AIFF", "AU", "W64", "RF64", "CAF"])
def test_truncated_file_is_rejected(tmp_path, container):
    path = write_audio(tmp_path / "a.wav", format=container)
    read_duration(path)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(InputError, match=r"a\.wav: truncated"):
        read_duration(path)


@pytest.mark.parametrize("suffix", ["ogg", "mp3"])
def test_lossy_formats_are_read(tmp_path, suffix):
    path = write_audio(tmp_path / f"a.{suffix}", generate_tone(44_100), 44_100)
    assert read_duration(path) == pytest.approx(0.5, abs=0.01)
    np.testing.assert_allclose(
        read_audio(path)[800:7000], generate_tone(16_000)[800:7000], atol=0.05
    )


def test_truncated_ogg_is_rejected(tmp_path):
    path = write_audio(tmp_path / "a.ogg", generate_noise(10))
    path.write_bytes(path.read_bytes()[:20_000])
    with pytest.raises(InputError, match="truncated"):
        read_duration(path)


def test_blockwise_resampling_equals_single_pass(tmp_path):
    samples = generate_noise(50, rate=44_100)
    path = write_audio(tmp_path / "a.wav", samples, 44_100, subtype="FLOAT")
    np.testing.assert_allclose(read_audio(path), soxr.resample(samples, 44_100, 16_000), atol=1e-5)


def test_long_mp3_decodes_continuously_and_truncation_is_rejected(tmp_path):
    path = write_audio(tmp_path / "a.mp3", np.tile(generate_tone(16_000), 140))
    np.testing.assert_allclose(read_audio(path), soundfile.read(path)[0], atol=1e-5)
    path.write_bytes(path.read_bytes()[:20_000])
    with pytest.raises(InputError, match="truncated"):
        read_audio(path)


@pytest.mark.skipif(os.name != "posix", reason="makes a named pipe")
def test_named_pipe_is_rejected_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "a.wav")
    with pytest.raises(InputError, match="audio must be in a file"):
        read_duration(tmp_path / "a.wav")


def test_span_selects_its_samples(tmp_path):
    path = write_audio(tmp_path / "a.flac", generate_noise(1))
    np.testing.assert_array_equal(read_audio(path, Span(0.25, 0.5)), read_audio(path)[4000:8000])


def test_streamed_wav_with_unknown_length_is_read(tmp_path):
    path = write_audio(tmp_path / "a.wav")
    content = path.read_bytes()
    size = content.index(b"data") + 4
    path.write_bytes(content[:size] + b"\xff\xff\xff\xff" + content[size + 4 :])
    assert read_duration(path) == 0.3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "unreadable audio"),
        ("not a sound at all", "unreadable audio"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "a Git LFS pointer"),
    ],
)
def test_non_audio_file_is_reported(tmp_path, content, cause):
    with pytest.raises(InputError, match=rf"a\.wav: {cause}"):
        read_duration(write_text(tmp_path / "a.wav", content))


@pytest.mark.parametrize("sample", [np.nan, 20_000])
def test_out_of_range_floats_are_rejected(tmp_path, sample):
    path = write_audio(tmp_path / "a.wav", np.array([0.1, sample]), subtype="FLOAT")
    with pytest.raises(InputError, match=r"a\.wav: has samples that are not finite"):
        read_audio(path)


@pytest.mark.parametrize(
    "array",
    [
        [0.5, -0.25, 0.0],
        np.array([2**14, -(2**13), 0], np.int16),
        np.array([2**30, -(2**29), 0], np.int32),
        np.array([[1, -0.5, 0.5], [0, 0, -0.5]]),
        np.array([[1, -0.5, 0.5], [0, 0, -0.5]]).T,
    ],
)
def test_convert_array_returns_mono_float32_without_resampling(array):
    expected = np.array([0.5, -0.25, 0], np.float32)
    np.testing.assert_array_equal(convert_array(array, 8000), expected, strict=True)


@pytest.mark.parametrize(
    ("array", "rate", "cause"),
    [
        ([0.1], "16000", "rate='16000'"),
        ([0.1], float("nan"), "rate=nan"),
        (np.zeros((2, 2, 2)), 16_000, r"shape \(2, 2, 2\)"),
        ([1, 2], 16_000, "dtype=int64"),
        ([0.1, 3000.0], 16_000, "within ±1"),
        (np.zeros(4 * 3600 * 1000, np.float32), 1000, r"lasts 4\.0 hours"),
    ],
)
def test_convert_array_rejects_invalid_input(array, rate, cause):
    with pytest.raises(InputError, match=cause):
        convert_array(array, rate)
