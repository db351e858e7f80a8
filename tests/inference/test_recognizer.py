import io
import json
import shutil
from functools import partial

import numpy as np
import pytest
import soundfile
import soxr
import torch
from safetensors.numpy import load_file

from mtlspeech import InputError, Recognizer
from mtlspeech.corpora.audio import read_audio
from mtlspeech.features.energy import SpeechBandEnergy, has_speech
from tests.helpers import (
    generate_noise,
    read_json,
    read_rows,
    train_successfully,
    write_audio,
    write_text,
)


@pytest.fixture(scope="module")
def recognizer(tiny_run):
    return Recognizer.load(tiny_run)


def test_posteriors_reproduce_stored_frame_predictions(recognizer, tiny_run, tiny_timit):
    rows = read_rows(tiny_run / "predictions/phoneme.csv")
    for utterance in {row["utterance"] for row in rows}:
        path = next(tiny_timit.rglob(utterance.upper().replace("_", "/") + ".WAV"))
        class_indices = recognizer.posteriors(path, task="phoneme").argmax(axis=1)
        utterance_rows = [row for row in rows if row["utterance"] == utterance]
        actual = [
            recognizer.classes["phoneme"][class_indices[int(row["frame"])]]
            for row in utterance_rows
        ]
        assert actual == [row["predicted"] for row in utterance_rows]


def test_embeddings_are_the_input_of_the_head(recognizer, tiny_run, speech):
    weights = load_file(tiny_run / "model/weights.safetensors")
    embeddings = recognizer.embeddings(speech[:16_000], 16_000, task="emotion")
    odds = np.exp(
        embeddings @ weights["0.branches.1.output.weight"].T + weights["0.branches.1.output.bias"]
    )
    posteriors = recognizer.posteriors(speech[:16_000], 16_000, task="emotion")
    np.testing.assert_allclose(posteriors, odds / odds.sum(axis=1, keepdims=True), atol=1e-5)
    assert embeddings.shape == (23, 16)
    assert recognizer.frame_times(2, task="emotion").tolist() == [0.05, 0.09]


@pytest.mark.parametrize(
    "sample_count", [16_000 * 12, 16_000 * 12 + 3201, 16_000 * 12 + 4481, 199_999]
)
def test_chunked_prediction_equals_unchunked(request, tiny_run, speech, monkeypatch, sample_count):
    audio, unchunked = speech[:sample_count], Recognizer.load(tiny_run)
    monkeypatch.setattr("mtlspeech.features.extraction.CHUNK_SECONDS", 1)
    chunked = Recognizer.load(tiny_run)
    for task in ("phoneme", "emotion"):
        actual, expected = (r.posteriors(audio, 16_000, task=task) for r in (chunked, unchunked))
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(thread_count := 2)
    actual, expected = chunked(audio, 16_000), unchunked(audio, 16_000)
    assert actual.segments == expected.segments
    assert actual.labels["emotion"].probabilities == pytest.approx(
        expected.labels["emotion"].probabilities, abs=1e-5
    )
    assert torch.get_num_threads() == thread_count


def test_arrays_of_any_layout_agree_with_the_file(recognizer, speech, tmp_path):
    resampled = soxr.resample(speech[:32_000], 16_000, 44_100)
    path = write_audio(tmp_path / "a.wav", np.stack([resampled, resampled / 2], axis=1), 44_100)
    floats, integers = (soundfile.read(path, dtype=dtype)[0] for dtype in ("float64", "int16"))
    for array in (
        floats,
        floats.T,
        integers,
        torch.from_numpy(floats.T),
        floats.mean(axis=1).tolist(),
    ):
        assert recognizer(array, 44_100).segments == recognizer(path).segments


def test_mapping_bytes_and_file_objects_agree_with_the_path(recognizer, speech, tmp_path):
    path = write_audio(tmp_path / "a.flac", soxr.resample(speech[:32_000], 16_000, 22_050), 22_050)
    samples, rate = soundfile.read(path)
    mapping, expected = {"array": samples, "sampling_rate": rate}, recognizer(path)
    with path.open("rb") as file:
        for audio in (mapping, path.read_bytes(), io.BytesIO(path.read_bytes()), file):
            actual = recognizer(audio)
            assert actual.segments == expected.segments
            assert actual.labels["emotion"].probabilities == pytest.approx(
                expected.labels["emotion"].probabilities, abs=1e-5
            )
    first, error, last = recognizer.each([mapping, b"no audio", path.read_bytes()])
    assert first.segments == last.segments == expected.segments
    assert isinstance(error, InputError)
    for single_item in (path, str(path), mapping):
        assert [result.segments for result in recognizer.each(single_item)] == [expected.segments]


@pytest.mark.parametrize(
    ("audio", "rate", "cause"),
    [
        (np.zeros(100), None, "an array needs its rate"),
        (np.zeros(100), 16, "an array needs its rate in Hz"),
        (np.zeros(0), 16_000, "is not samples"),
        (np.zeros((200, 200)), 16_000, "is not samples"),
        (np.array([0, np.nan]), 16_000, "finite floats"),
        (np.array([0.0, 20_000.0]), 16_000, "within ±1"),
        ("missing.wav", None, "missing.wav: No such file"),
        (b"no audio", None, "the audio bytes: unreadable"),
        (io.StringIO("text"), None, "open it in binary mode"),
        ({"array": np.zeros(100)}, None, "no key 'sampling_rate'"),
        ("a.wav", 8000, "rate=8000: is only for an array"),
    ],
)
def test_invalid_audio_raises_input_error(recognizer, audio, rate, cause):
    with pytest.raises(InputError, match=cause):
        recognizer(audio, rate)


TIME = np.arange(48_000) / 16_000


@pytest.mark.parametrize(
    "audio",
    [
        np.zeros(48_000),
        np.zeros(1),
        generate_noise(3),
        generate_noise(3) / 1000,
        np.sin(2 * np.pi * 440 * TIME) / 3,
        np.sign(np.sin(2 * np.pi * 50 * TIME)) / 10,
        np.concatenate([np.zeros(16_000), generate_noise(2)]),
        generate_noise(3) / 50 + (TIME == 1),
    ],
)
def test_audio_without_speech_has_no_label(recognizer, audio):
    recognition = recognizer(audio, 16_000)
    emotion = recognition.labels["emotion"]
    assert (emotion.label, emotion.probabilities) == (None, {})
    assert recognition.segments["phoneme"][-1].end == recognition.duration


def test_real_speech_is_detected_at_minus_20_db(real_speech):
    compute_energies = SpeechBandEnergy()
    for path in sorted((real_speech / "crema-d/AudioWAV").glob("*_SAD_*"))[::5]:
        (energies,) = compute_energies([torch.from_numpy(read_audio(path) / 10)])
        assert has_speech(energies.numpy()), path


def test_model_trained_on_steady_sounds_labels_them(tmp_path):
    rows = ["path,speaker,label"]
    for speaker in range(5):
        for pitch in (300, 900):
            write_audio(
                tmp_path / f"{speaker}{pitch}.wav", np.sin((pitch + speaker) * TIME * 6.28) / 3
            )
            rows.append(f"{speaker}{pitch}.wav,{speaker},{pitch}")
    manifest = write_text(tmp_path / "m.csv", "\n".join(rows))
    task = {"+vowel.corpus": "csv", "+vowel.root": manifest, "tasks": "[vowel]"}
    train_successfully(tmp_path / "run", task | {"net.hidden": "[32]", "trainer.max_epochs": 2})
    recognizer = Recognizer.load(tmp_path / "run")
    assert recognizer(tmp_path / "0900.wav").labels["vowel"].label == "900"
    assert recognizer(np.zeros(8000), 16_000).labels["vowel"].label is None


def test_long_recording_has_a_label_for_each_window(recognizer, speech):
    audio = np.concatenate([speech[:80_000], np.zeros(80_000, np.float32), speech[80_000:192_000]])
    emotion = recognizer(audio, 16_000).labels["emotion"]
    assert [(w.start, w.end, w.label is None) for w in emotion.windows] == [
        (0, 5, False),
        (5, 10, True),
        (10, 17, False),
    ]
    last_window = recognizer(audio[160_000:], 16_000).labels["emotion"]
    assert emotion.windows[2].probabilities == pytest.approx(last_window.probabilities, abs=0.08)
    assert not last_window.windows


def test_appended_silence_does_not_change_probabilities(recognizer, speech):
    def predict_probabilities(*parts):
        return recognizer(np.concatenate(parts), 16_000).labels["emotion"].probabilities

    clip, noise = speech[:80_000], generate_noise(20) / 30
    assert predict_probabilities(clip, np.zeros(64_000)) == pytest.approx(
        predict_probabilities(clip), abs=0.1
    )
    assert predict_probabilities(clip, noise) == pytest.approx(predict_probabilities(clip), abs=0.1)


def test_segment_boundary_is_midway_between_frames(recognizer, speech):
    segments = recognizer(speech[:32_000], 16_000).segments["phoneme"]
    assert (segments[0].start, segments[-1].end) == (0, 2)
    assert [s.end for s in segments[:-1]] == [s.start for s in segments[1:]]
    assert {round(s.start * 10_000) % 100 for s in segments[1:]} == {75}


@pytest.mark.parametrize("net", ["sref4", "wsprop4"])
def test_moved_model_directory_reproduces_stored_prediction(tiny, tiny_iemocap, tmp_path, net):
    train_successfully(tmp_path / "run", tiny | {"net": net, "feat": "mfcc"})
    row = read_rows(tmp_path / "run/predictions/emotion.csv")[0]
    (tmp_path / "run/model").rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "run")
    path = next(tiny_iemocap.rglob(row["utterance"] + ".wav"))
    actual = Recognizer.load(tmp_path / "moved")(path).labels["emotion"].probabilities
    assert actual == pytest.approx({name: float(row[f"p_{name}"]) for name in actual}, abs=1e-4)


def edit_card(modify_card):
    def damage_model(directory):
        modify_card(card := read_json(directory / "model.json"))
        write_text(directory / "model.json", json.dumps(card))

    return damage_model


def flip_weight_bit(directory):
    content = bytearray((directory / "weights.safetensors").read_bytes())
    content[-5] ^= 1
    (directory / "weights.safetensors").write_bytes(content)


@pytest.mark.parametrize(
    ("damage_model", "cause"),
    [
        (flip_weight_bit, "weights.safetensors: damaged"),
        (
            lambda directory: (directory / "weights.safetensors").unlink(),
            "weights.safetensors: missing",
        ),
        (lambda directory: (directory / "model.json").unlink(), "contains no trained model"),
        (lambda directory: write_text(directory / "model.json", '{"format"'), "it is not JSON"),
        (lambda directory: write_text(directory / "model.json", "[]"), "model.json: damaged"),
        (edit_card(lambda card: card.update(format=3, networks=7)), "made by a newer mtlspeech"),
        (edit_card(lambda card: card["networks"][0].update(kind="os.system")), "networks.0.kind"),
        (
            edit_card(lambda card: card["networks"][0].update(_target_="os.system")),
            "networks.0._target_",
        ),
        (edit_card(lambda card: card["networks"][0].update(hidden=[65_536] * 3)), "does not fit"),
        (edit_card(lambda card: card["tasks"]["phoneme"]["classes"].pop()), "does not fit"),
        (edit_card(lambda card: card["tasks"].pop("emotion")), "networks have the tasks"),
        (
            edit_card(lambda card: card["tasks"]["emotion"]["normalisation"]["mean"].pop()),
            "normalisation",
        ),
    ],
)
def test_damaged_or_newer_model_raises_input_error(tiny_run, tmp_path, damage_model, cause):
    damage_model(directory := shutil.copytree(tiny_run / "model", tmp_path / "model"))
    with pytest.raises(InputError, match=cause):
        Recognizer.load(directory)
