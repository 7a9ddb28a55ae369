"""The signal and image examples compile whole, and compute what they say."""

import runpy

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
