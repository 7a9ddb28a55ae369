"""The signal and image examples compile whole, and compute what they say."""

import runpy
import wave

import torch

from support.models import assert_matches, checked
from support.processes import ROOT


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_the_audio_pipeline():
    checked(example("audio")["build"](2000), torch.randn(2, 2000))


def test_the_blocked_biquad_is_the_recurrence():
    audio = example("audio")
    (b, a), x = audio["high_pass"](80), torch.randn(1, 500)
    xs, ys = [0, 0, *x[0].tolist()], [0, 0]
    for n in range(2, len(xs)):
        ys.append(sum(b[k] * xs[n - k] for k in range(3)) - a[1] * ys[-1] - a[2] * ys[-2])
    assert_matches(audio["Biquad"](b, a, 500)(x), torch.tensor([ys[2:]]))


def test_the_image_pipeline():
    checked(example("image")["build"](), torch.randint(256, (1, 150, 200, 3), dtype=torch.uint8))


def test_speech_is_spelled_for_the_voice_and_written(tmp_path):
    speech, table = example("speech"), {symbol: [n] for n, symbol in enumerate("_^$ab")}
    usual = {"noise_scale": 0, "length_scale": 1, "noise_w": 0}
    settings = {"phoneme_id_map": table, "inference": usual}
    samples = speech["speak"](lambda ids, length, _: ids / length, settings, "a?b")
    assert (samples * 7).round().tolist() == [1, 0, 3, 0, 4, 0, 2]
    speech["write"](tmp_path / "out.wav", samples, 8000)
    with wave.open(str(tmp_path / "out.wav")) as file:
        assert (file.getnframes(), file.getframerate()) == (7, 8000)
