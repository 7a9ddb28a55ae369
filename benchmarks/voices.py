"""Checks published text-to-speech files against ONNX Runtime, and times both."""

import json
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import eggfuse

_KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
FILES = {
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": (_KOKORO, "onnx/model.onnx"),
    "kokoro-int8": (_KOKORO, "onnx/model_quantized.onnx"),
}
HEADER = [
    "Voice",
    "Compile, s",
    "Samples",
    "Error",
    "Its own",
    "eggfuse, ms",
    "ONNX Runtime, ms",
    "Speed-up",
]

_PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps."  # noqa: RUF001
_OWN_ERRORS = 3  # ours may be so many times ONNX Runtime's own
_LEAST_LIMIT = 1e-3
_FRAME, _HOP = 1024, 256


def _download(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


def _inputs(name: str) -> list[np.ndarray]:
    """Piper's noise is turned off. Kokoro draws none, and its style here is made up."""
    repository, file = FILES[name]
    if repository != _KOKORO:
        table = json.loads(_download(repository, f"{file}.json").read_bytes())["phoneme_id_map"]
        ids = [n for each in f"^{_PHONEMES}" for n in (*table[each], *table["_"])] + table["$"]
        return [np.array([ids]), np.array([len(ids)]), np.float32([0, 1, 0])]
    table = json.loads(_download(repository, "tokenizer.json").read_bytes())["model"]["vocab"]
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    return [np.array([[0, *(table[each] for each in _PHONEMES), 0]]), style, np.float32([1])]


def _session(source: Path | bytes, threads: int) -> Callable[..., np.ndarray]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]


def _nudged(path: Path) -> bytes:
    """The model with its float weights moved by about one unit in the last place."""
    proto, random = onnx.load(path), np.random.default_rng(0)
    for tensor in proto.graph.initializer:
        if tensor.data_type == tensor.FLOAT and np.prod(tensor.dims) > 100:
            x = onnx.numpy_helper.to_array(tensor)
            moved = x + x * np.float32(1e-7) * random.standard_normal(x.shape, np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(moved, tensor.name))
    return bytes(proto.SerializeToString())


def _error(got: np.ndarray, want: np.ndarray) -> float:
    """By the norm of the waveform. A duration that rounds the other way shifts all that follows,
    so sounds of unequal lengths are compared by their mean spectra."""
    if got.shape != want.shape:
        frames = (np.lib.stride_tricks.sliding_window_view(x.ravel(), _FRAME) for x in (got, want))
        got, want = (np.abs(np.fft.rfft(x[::_HOP] * np.hanning(_FRAME))).mean(0) for x in frames)
    return float(np.nan_to_num(np.linalg.norm(got - want) / np.linalg.norm(want), nan=np.inf))


def _seconds(calls: Sequence[Callable[[], Any]], rounds: int, threads: int) -> np.ndarray:
    """The median of each. One thread is timed by its own clock, which other work disturbs less."""
    clock, times = time.thread_time if threads == 1 else time.perf_counter, []
    for _ in range(rounds):
        for call in calls:
            start = clock()
            call()
            times.append(clock() - start)
    return np.median(np.reshape(times, (rounds, len(calls))), 0)


def measure(name: str, threads: int, rounds: int) -> tuple[bool, list[str]]:
    """Whether it matches, and its row. It is the saved and loaded model that runs."""
    path, inputs, start = _download(*FILES[name]), _inputs(name), time.process_time()
    bounds = {"sequence_length": (2, 512)} if FILES[name][0] == _KOKORO else None
    fast = eggfuse.optimize(path, inputs, threads=threads, dynamic_shapes=bounds)
    compiling = time.process_time() - start
    with tempfile.TemporaryDirectory() as folder:
        fast.save(Path(folder, "voice.egf"))
        ours, theirs = eggfuse.load(Path(folder, "voice.egf")), _session(path, threads)
    got, want = ours(*inputs), theirs(*inputs)
    error, own = _error(got, want), _error(_session(_nudged(path), threads)(*inputs), want)
    row = [name, f"{compiling:.0f}", f"{got.size:,} of {want.size:,}", f"{error:.1e}", f"{own:.1e}"]
    matches = error < max(_OWN_ERRORS * own, _LEAST_LIMIT)
    if not rounds:
        return matches, [*row, "-", "-", "-"]
    first, second = _seconds([lambda: ours(*inputs), lambda: theirs(*inputs)], rounds, threads)
    row += [
        f"{first * 1e3:.0f}",
        f"{second * 1e3:.0f}",
        f"{second / first * got.size / want.size:.2f}",
    ]
    return matches, row
