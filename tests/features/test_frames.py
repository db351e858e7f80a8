import numpy as np

from mtlspeech.corpora.corpus import Segment
from mtlspeech.features.frames import IGNORE_INDEX, Frames, label_frames
from tests.helpers import MSPEC, PHONE_FRAMES, prepare_training, write_audio, write_text

# A boundary at frame 10's center, one a sample past frame 25's, and an arbitrary one.
TONES = [("aa", 300, 1800), ("iy", 1500, 4201), ("s", 5000, 7333), ("aa", 300, 9000)]


def test_tones_give_each_frame_the_label_at_its_center(tmp_path, tiny):
    ends = [end for _, _, end in TONES]
    lengths = np.diff([0, *ends])
    frequencies = np.repeat([hz for _, hz, _ in TONES], lengths)
    sample_labels = np.repeat([phone for phone, _, _ in TONES], lengths)
    starts = [0, *ends[:-1]]
    lines = [
        f"{start} {end} {phone}\n" for start, (phone, _, end) in zip(starts, TONES, strict=True)
    ]
    samples = 0.5 * np.sin(2 * np.pi * np.cumsum(frequencies) / 16_000)
    for speaker in ("faaa0", "fbbb0", "fccc0"):
        directory = tmp_path / f"dr1-{speaker}"
        write_audio(directory / "sx1.wav", samples)
        write_text(directory / "sx1.phn", "".join(lines))

    _, (task,), _ = prepare_training(tiny | {"phoneme.root": tmp_path, "tasks": "[phoneme]"})
    train = task.splits["train"]
    labels = np.array(task.task_type.classes)[train.references[0].targets]
    centers = 200 + 160 * np.arange(1 + (9000 - 400) // 160)
    assert labels.tolist() == sample_labels[centers].tolist()
    assert labels[[9, 10, 25, 26]].tolist() == ["aa", "iy", "iy", "s"]

    # Away from the boundaries, each frame's loudest band is that of its label's tone.
    loudest_bands = task.frames.values[train.labelled_rows, :42].argmax(axis=1)
    mel = 2595 * np.log10(1 + np.array([*frequencies[centers], 8000]) / 700)
    is_steady = np.abs(centers[:, None] - ends).min(axis=1) > 60
    assert np.abs(loudest_bands + 1 - 43 * mel[:-1] / mel[-1])[is_steady].max() < 1


def test_gaps_overlaps_and_unlabeled_segments_are_ignored():
    segments = [
        Segment(0.0, 0.03, "a"),
        Segment(0.03, 0.04, None),
        Segment(0.05, 0.08, "b"),
        Segment(0.07, 0.09, "a"),
    ]
    labels = label_frames(segments, PHONE_FRAMES.get_frame_centers(9), {"a": 0, "b": 1})
    assert labels.tolist() == [0, 0, *[IGNORE_INDEX] * 2, 1, 1, IGNORE_INDEX, 0, IGNORE_INDEX]


def test_statistics_cover_only_the_selected_rows():
    values = np.array([[1, 5], [100, 100], [7, 5]], np.float16)
    frames = Frames(values, np.array([0, 3]), MSPEC, PHONE_FRAMES)
    mean, std = frames.compute_mean_and_std(np.array([0, 2]))
    assert (mean.tolist(), std.tolist()) == ([4, 5], [3, 1])
