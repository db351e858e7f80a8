"""A source-filter formant synthesizer for the demo speech, with targets for TIMIT's phones."""

from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray

from mtlspeech.corpora.audio import SAMPLE_RATE

Array = NDArray[np.float64]
Formants = tuple[float, float, float]  # in Hz, for an adult male voice

HOP_LENGTH = 80  # samples between updates of the vocal tract filter
WINDOW_LENGTH = 256
FREQUENCIES = np.fft.rfftfreq(WINDOW_LENGTH, 1 / SAMPLE_RATE)
UPPER_FORMANTS = (3500, 4500)
BANDWIDTHS = (90, 110, 160, 250, 300)


class Phone(NamedTuple):
    duration_ms: float
    formants: Formants = (400, 1500, 2500)
    voicing: float = 0.0
    friction: float = 0.0
    friction_hz: float = 4000
    end_formants: Formants | None = None


VOWELS = {
    "iy": Phone(100, (280, 2280, 2950), 1),
    "ih": Phone(80, (410, 1950, 2600), 1),
    "ix": Phone(55, (430, 1800, 2550), 0.7),
    "eh": Phone(95, (560, 1780, 2500), 1),
    "ae": Phone(140, (690, 1680, 2420), 1),
    "aa": Phone(125, (740, 1130, 2480), 1),
    "ao": Phone(125, (610, 900, 2450), 1),
    "ah": Phone(90, (620, 1270, 2480), 1),
    "ax": Phone(55, (510, 1350, 2500), 0.7),
    "uh": Phone(80, (460, 1090, 2320), 1),
    "uw": Phone(110, (320, 930, 2260), 1),
    "er": Phone(115, (480, 1340, 1680), 1),
    "ey": Phone(130, (500, 1900, 2550), 1, end_formants=(330, 2250, 2800)),
    "ay": Phone(150, (730, 1220, 2500), 1, end_formants=(420, 1950, 2550)),
    "aw": Phone(160, (720, 1400, 2480), 1, end_formants=(470, 950, 2380)),
    "ow": Phone(130, (560, 1050, 2380), 1, end_formants=(400, 820, 2330)),
    "oy": Phone(165, (540, 860, 2420), 1, end_formants=(400, 1880, 2480)),
}
KOREAN_VOWELS = {  # in the Revised Romanization
    "a": Phone(260, (740, 1370, 2570), 1),
    "eo": Phone(260, (610, 1080, 2680), 1),
    "o": Phone(260, (440, 860, 2670), 1),
    "u": Phone(260, (350, 930, 2560), 1),
    "eu": Phone(260, (400, 1490, 2500), 1),
    "i": Phone(260, (310, 2220, 3050), 1),
    "e": Phone(260, (520, 1930, 2630), 1),
}
CONSONANTS = {
    "l": Phone(65, (370, 1020, 2850), 0.55),
    "r": Phone(60, (350, 1090, 1420), 0.6),
    "w": Phone(65, (300, 650, 2200), 0.5),
    "y": Phone(60, (260, 2120, 3050), 0.5),
    "m": Phone(65, (250, 1050, 2150), 0.3),
    "n": Phone(60, (250, 1500, 2650), 0.3),
    "ng": Phone(65, (250, 2050, 2800), 0.3),
    "dx": Phone(30, (330, 1650, 2650), 0.2),
    "q": Phone(45, (500, 1450, 2500), 0.08),
    "hh": Phone(65, friction=0.08, friction_hz=1400),
    "s": Phone(110, friction=0.3, friction_hz=6000),
    "sh": Phone(115, friction=0.35, friction_hz=3100),
    "f": Phone(100, friction=0.04, friction_hz=3600),
    "th": Phone(90, friction=0.035, friction_hz=6500),
    "z": Phone(85, (250, 1450, 2600), 0.12, 0.2, 6000),
    "zh": Phone(80, (270, 1800, 2600), 0.12, 0.22, 3100),
    "v": Phone(60, (240, 1100, 2200), 0.16, 0.03, 3600),
    "dh": Phone(45, (280, 1350, 2550), 0.16, 0.025, 6500),
    "p": Phone(45, friction=0.09, friction_hz=800),
    "t": Phone(50, friction=0.16, friction_hz=4400),
    "k": Phone(55, friction=0.15, friction_hz=2000),
    "b": Phone(22, (250, 950, 2150), 0.2, 0.07, 800),
    "d": Phone(28, (250, 1700, 2650), 0.2, 0.1, 4400),
    "g": Phone(32, (250, 2000, 2500), 0.2, 0.1, 2000),
    "ch": Phone(85, friction=0.26, friction_hz=3700),
    "jh": Phone(60, (260, 1850, 2750), 0.14, 0.18, 3700),
}
CLOSURE_BEFORE = {"ch": "tcl", "jh": "dcl"} | {stop: f"{stop}cl" for stop in "ptkbdg"}
PHONES = {
    **VOWELS,
    **CONSONANTS,
    **dict.fromkeys(("pcl", "tcl", "kcl"), Phone(55)),
    **dict.fromkeys(("bcl", "dcl", "gcl"), Phone(50, (200, 1200, 2400), 0.04)),
    "h#": Phone(160),
}


class Voice(NamedTuple):
    pitch_hz: float
    formant_scale: float
    gain_db: float


class Style(NamedTuple):
    """An emotion's offsets from neutral speech. Fields without a unit are logarithmic."""

    pitch_octaves: float = 0.0
    pitch_range: float = 0.0
    gain_db: float = 0.0
    tempo: float = 0.0
    brightness: float = 0.0
    breathiness: float = 0.0


# pitch_octaves, pitch_range, gain_db, tempo, brightness, breathiness
NEUTRAL = Style()
ANGRY = Style(0.2, 0.3, 9, 0.2, 0.7, -0.6)
HAPPY = Style(0.5, 0.7, 4, 0.1, 0.2, 0.4)
SAD = Style(-0.2, -0.7, -6, -0.3, -0.4, 1)
_STYLE_STD = Style(0.12, 0.25, 3, 0.1, 0.22, 0.45)


def sample_sentence(syllable_count: int, rng: np.random.Generator) -> list[str]:
    """Return the phone names of random syllables between two silences."""
    names = []
    for _ in range(syllable_count):
        for consonant in rng.choice(list(CONSONANTS), size=rng.integers(1, 3), replace=False):
            if consonant in CLOSURE_BEFORE:
                names.append(CLOSURE_BEFORE[consonant])
            names.append(str(consonant))
        names.append(str(rng.choice(list(VOWELS))))
    return ["h#", *names, "h#"]


def sample_voice(voice_type: str, rng: np.random.Generator) -> Voice:
    """Return a random voice. `voice_type` is F (female), M (male) or C (child)."""
    means = {"F": (200, 1.13), "M": (118, 1), "C": (255, 1.3)}
    pitch_hz, formant_scale = means[voice_type.upper()]
    return Voice(
        pitch_hz * rng.lognormal(0, 0.06),
        formant_scale * rng.lognormal(0, 0.025),
        rng.normal(0, 1.0),
    )


def sample_style(mean: Style, rng: np.random.Generator) -> Style:
    """Return one utterance's style. The distributions of different emotions overlap."""
    return Style(*(np.array(mean) * rng.uniform(0.6, 1.2) + rng.normal(0, _STYLE_STD)))


def synthesize_speech(
    phones: list[Phone], voice: Voice, style: Style, rng: np.random.Generator
) -> tuple[Array, NDArray[np.int64]]:
    """Return the waveform, `[samples]`, and the end sample of each phone, `[phones]`."""
    durations_ms = np.array([phone.duration_ms for phone in phones])
    durations_ms = durations_ms * rng.lognormal(-style.tempo, 0.15, len(phones))
    frame_counts = np.round(durations_ms * SAMPLE_RATE / 1000 / HOP_LENGTH)
    frame_counts = np.maximum(2, frame_counts).astype(np.int64)
    sample_count = int(frame_counts.sum()) * HOP_LENGTH

    voiced, unvoiced = _compute_filter_gains(phones, frame_counts, voice, style, rng)
    breath = 0.12 * np.exp(style.breathiness) * rng.standard_normal(sample_count)
    pulses = _generate_glottal_pulses(sample_count, voice, style, rng)
    speech = _apply_filter(pulses + breath, voiced)
    speech += _apply_filter(rng.standard_normal(sample_count), unvoiced)
    gain = 0.02 * 10 ** ((voice.gain_db + style.gain_db) / 20)
    room_noise = rng.normal(0, 2e-4, sample_count)
    return np.clip(gain * speech + room_noise, -1, 1), np.cumsum(frame_counts) * HOP_LENGTH


def _generate_glottal_pulses(
    sample_count: int, voice: Voice, style: Style, rng: np.random.Generator
) -> Array:
    """Return a unit-power pulse train whose pitch has a sinusoidal contour and declination."""
    time = np.arange(sample_count) / SAMPLE_RATE
    contour = np.sin(2 * np.pi * (rng.uniform(0.8, 1.6) * time + rng.uniform()))
    declination = 0.1 * time / time[-1]
    octaves = style.pitch_octaves + 0.1 * np.exp(style.pitch_range) * contour - declination
    cycles_per_sample = voice.pitch_hz * 2**octaves / SAMPLE_RATE
    cycles = np.cumsum(cycles_per_sample)
    samples_from_pulse = (cycles - np.round(cycles)) / cycles_per_sample
    pulses: Array = np.maximum(0, 1 - np.abs(samples_from_pulse))
    return (pulses - float(pulses.mean())) / float(pulses.std())


def _compute_filter_gains(
    phones: list[Phone],
    frame_counts: NDArray[np.int64],
    voice: Voice,
    style: Style,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """Return the gains of the voiced and the noise source, each `[frames, frequencies]`."""

    def sample_trajectory(targets: list[float], sigma: float) -> Array:
        values = np.repeat(targets * rng.lognormal(0, sigma, len(targets)), frame_counts)
        return np.asarray(scipy.ndimage.uniform_filter1d(values, 3)[:, None])

    glides = [
        np.linspace(phone.formants, phone.end_formants or phone.formants, frame_count)
        * rng.lognormal(0, 0.06, 3)
        for phone, frame_count in zip(phones, frame_counts, strict=True)
    ]
    # Smoothing across phone boundaries models coarticulation.
    formants = scipy.ndimage.uniform_filter1d(np.concatenate(glides), 5, axis=0).T[:, :, None]
    voiced = np.hypot(1, FREQUENCIES / 300) ** (style.brightness - 1)
    for formant, bandwidth in zip([*formants, *UPPER_FORMANTS], BANDWIDTHS, strict=True):
        ratio = FREQUENCIES / (formant * voice.formant_scale)
        voiced = voiced / np.sqrt((1 - ratio**2) ** 2 + (ratio * bandwidth / formant) ** 2)

    center = sample_trajectory([phone.friction_hz for phone in phones], 0.06) * voice.formant_scale
    unvoiced = 1 / (1 + (4 * (FREQUENCIES / center - 1)) ** 2)
    return (
        _normalize_power(voiced) * sample_trajectory([phone.voicing for phone in phones], 0.2),
        _normalize_power(unvoiced) * sample_trajectory([phone.friction for phone in phones], 0.2),
    )


def _normalize_power(gains: Array) -> Array:
    return np.asarray(gains / np.sqrt(np.mean(gains**2, axis=1, keepdims=True)))


def _apply_filter(source: Array, gains: Array) -> Array:
    """Multiply the STFT of `source`, `[samples]`, by `gains`, `[frames, frequencies]`."""
    framing = {"nperseg": WINDOW_LENGTH, "noverlap": WINDOW_LENGTH - HOP_LENGTH}
    spectrum = scipy.signal.stft(source, **framing)[2]
    gains = np.pad(gains, ((0, spectrum.shape[1] - len(gains)), (0, 0)), mode="edge")
    return np.asarray(scipy.signal.istft(spectrum * gains.T, **framing)[1][: len(source)])
