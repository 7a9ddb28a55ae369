"""Text to speech with a Piper voice, compiled from the hub's ONNX file. It needs no PyTorch.

    python examples/speech.py "Hello, world." -o hello.wav

It needs `huggingface_hub`, and the program `espeak-ng` to turn text into phonemes. With --phonemes
it takes those in place of text. The first run compiles the voice, and later ones load it.
"""

import argparse
import json
import shutil
import subprocess
import sys
import unicodedata
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import eggfuse

REPOSITORY = "rhasspy/piper-voices"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def phonemes_of(text: str, language: str) -> str:
    if not shutil.which("espeak-ng"):
        sys.exit("Install espeak-ng, or pass --phonemes.")
    command = ["espeak-ng", "-q", "--ipa", "-v", language, "--stdin"]
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=True)
    return ", ".join(filter(None, map(str.strip, done.stdout.splitlines()))) + "."


def speak(voice: Callable[..., Any], settings: dict[str, Any], phonemes: str) -> np.ndarray:
    """The samples. The model decides how many there are, from the durations that it predicts."""
    table, usual = settings["phoneme_id_map"], settings["inference"]
    known = [each for each in unicodedata.normalize("NFD", phonemes) if each in table]
    ids = [n for symbol in ("^", *known) for n in (*table[symbol], *table["_"])] + table["$"]
    scales = np.float32([usual["noise_scale"], usual["length_scale"], usual["noise_w"]])
    return voice(np.array([ids]), np.array([len(ids)]), scales).ravel()


def write(path: Path, samples: np.ndarray, rate: int) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())


def main() -> None:
    from huggingface_hub import hf_hub_download

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text")
    parser.add_argument("-o", "--output", type=Path, default=Path("speech.wav"))
    parser.add_argument("--phonemes", action="store_true", help="the text is in IPA already")
    parser.add_argument("--voice", default=VOICE, help=f"a file of {REPOSITORY}, with one speaker")
    options = parser.parse_args()
    settings = json.loads(Path(hf_hub_download(REPOSITORY, f"{options.voice}.json")).read_bytes())
    language = settings["espeak"]["voice"]
    phonemes = options.text if options.phonemes else phonemes_of(options.text, language)
    compiled = Path(f"{Path(options.voice).stem}.egf")
    if not compiled.exists():
        eggfuse.optimize(hf_hub_download(REPOSITORY, options.voice)).save(compiled)
    samples, rate = (
        speak(eggfuse.load(compiled), settings, phonemes),
        settings["audio"]["sample_rate"],
    )
    write(options.output, samples, rate)
    print(f"Wrote {len(samples) / rate:.1f} s of speech to {options.output}")


if __name__ == "__main__":
    main()
