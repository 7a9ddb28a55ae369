"""How soon a saved model gives its first result, from the start of a new process."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import eggfuse
from benchmarks import method, suite

# The clock is the system's, so the parent's reading and the child's can be compared.
_CHILD = """
import time
marks = [time.monotonic()]
import json, sys
import numpy as np
from eggfuse import load
marks.append(time.monotonic())
path, verify = sys.argv[1], sys.argv[2] == "True"
loaded = load(f"{path}.egf", verify=verify)
marks.append(time.monotonic())
want, *inputs = np.load(f"{path}.npz").values()
got = loaded(*inputs)
marks.append(time.monotonic())
assert not {"torch", "egglog", "llvmlite"} & set(sys.modules)
print(json.dumps([float(abs(got - want).max() / abs(want).max()), *marks]))
"""
_CASES = {
    "in the page cache": (True, False),
    "the same, with `verify=False`": (False, False),
    "dropped from the page cache": (True, True),
}


def save(name: str, stem: Path) -> None:
    workload = suite.load(name)
    inputs = workload.inputs(1)
    eggfuse.optimize(workload.model, inputs, strict=True).save(stem.with_suffix(".egf"))
    np.savez(stem.with_suffix(".npz"), workload.model(*inputs), *inputs)


def start(stem: Path, verify: bool, is_cold: bool) -> list[float]:
    """The seconds of Python's start, the imports, the load and the first call, and their sum."""
    if is_cold:
        with stem.with_suffix(".egf").open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    command, began = [sys.executable, "-c", _CHILD, str(stem), str(verify)], time.monotonic()
    error, *marks = json.loads(subprocess.check_output(command))
    if not error < method.ERROR_LIMIT:
        raise SystemExit(f"{stem.name} is wrong by {error:.1e} of its largest output")
    return [*np.diff([began, *marks]), marks[-1] - began]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["resnet50"], choices=suite.MODELS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, help="keeps the saved files, for a later run")
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        for name in options.models:
            stem = Path(options.folder or temporary, name)
            if not stem.with_suffix(".npz").exists():
                save(name, stem)
            size = stem.with_suffix(".egf").stat().st_size / 1e6
            for case, settings in _CASES.items() if options.rounds else ():
                runs = [start(stem, *settings) for _ in range(options.rounds)]
                medians = (statistics.median(each) for each in zip(*runs, strict=True))
                rows.append([f"{name} ({size:.0f} MB), {case}", *(f"{s:.3f}" for s in medians)])
    print(method.processor())
    print(method.markdown(["Seconds", "Python", "Imports", "Load", "First call", "In all"], rows))


if __name__ == "__main__":
    main()
