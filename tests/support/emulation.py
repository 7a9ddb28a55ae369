"""Links exported models with Debian's gcc for their CPU, and runs them under qemu-user."""

import math
import shutil
import subprocess
import tempfile
from pathlib import Path

import ml_dtypes  # noqa: F401 (it teaches NumPy the name of bfloat16)
import numpy as np
import pytest
import torch

from eggfuse.deployment import linking
from eggfuse.frontends.torch.tensors import to_tensor
from eggfuse.lower.link.export.interface import Interface, Status
from eggfuse.model import saving
from eggfuse.runtime import memory, operands
from eggfuse.runtime.saved import results as saved_results
from eggfuse.runtime.saved.records import MAIN
from eggfuse.runtime.signature import Tensor

# The plainest CPU that has each level, so that any further instruction is illegal.
_CPUS = {
    "x86-64-v2": "Nehalem",
    "x86-64-v3": "Haswell",
    "aarch64": "cortex-a53",
    "riscv64": "rv64,v=true,vlen=128,vext_spec=v1.0",
    "riscv64+zvl256b": "rv64,v=true,vlen=256,vext_spec=v1.0",
}
_HARNESS = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include "model.h"

/* Dirty memory that ends where a page begins which must not be touched. */
static void *fenced(size_t size) {
    size_t page = 65536, span = (size + SLACK + page - 1) / page * page;
    char *start = mmap(0, span + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start + span, page, PROT_NONE);
    return memset(start + span - size - SLACK, 0xFF, size);
}

int main(void) {
    void *at[256];
    int64_t shapes[256][16];
    size_t bytes[256];
    int ranks[256], status;
    BODY
    return 0;
}
"""


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def link(architecture, *arguments, folder):
    """A static program, with no libm and none of the compiler's own routines for the model."""
    flags = ["-static", "-O1", "-Wall", "-Wextra", "-Werror", "-Wno-unused", "-pthread", "-I."]
    command = [tool(f"{architecture}-linux-gnu-gcc"), *flags, *map(str, arguments), "-o", "program"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return Path(folder, "program")


def run(program, architecture, cpu, given=b""):
    """With no `cpu`, it runs on this machine."""
    emulator = [tool(f"qemu-{architecture}"), "-cpu", _CPUS.get(cpu, cpu)] if cpu else []
    command = [*emulator, program]
    return subprocess.run(
        command, cwd=program.parent, input=given, capture_output=True, timeout=900
    )


def emulated(fast, /, *args, **kwargs):
    """The results of a model that was optimized for a named CPU, in the model's structure."""
    return Emulated(fast)(*args, **kwargs)


class Emulated:
    """Exports once. Each call links a program, and writes back the arguments that it wrote."""

    def __init__(self, fast, cpu=None, capacity=1000, **options):
        self.capacity = capacity
        self._temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self._temporary.name)
        self.model = saving.model_of(fast, options.get("targets"), None)
        linking.export(lambda: self.model, self.folder / "model.o", None)
        variant = self.model.variants[0]
        self._architecture = variant.needs.architecture
        self.cpu = cpu or (variant.target if variant.target in _CPUS else "max")
        if not cpu and self.cpu == "max" and not variant.needs.unmet():
            self.cpu = None

    def __call__(self, /, *args, **kwargs):
        entry = self.model.variants[0].entries[MAIN]
        first, (point,) = entry.routines[0], Interface(self.model, "model").entries
        bound = entry.signature.bind(entry.signature.named_or_keyed(args, kwargs))
        arrays = [
            operands.as_array(leaf.name, x, leaf.type.dtype.numpy)
            for leaf, x in bound
            if isinstance(leaf, Tensor)
        ]
        shapes = [x.shape if isinstance(leaf, Tensor) else (x,) for leaf, x in bound]
        extents = {
            dim: extent
            for (_, expected), shape in zip(first.shapes, shapes, strict=True)
            for dim, extent in zip(expected, shape, strict=True)
        }
        numbers = [extents[dim] for dim in point.extents] + [self.capacity]
        body = self._body(point, list(map(str, numbers))[: len(point.numbers)], arrays)
        (self.folder / "main.c").write_text(_HARNESS.replace("BODY", "\n    ".join(body)))
        # qemu's masked loads of x86 read the masked lanes too, which the hardware's do not.
        slack = f"-DSLACK={64 if self.cpu and self._architecture == 'x86_64' else 0}"
        program = link(self._architecture, "main.c", "model.o", slack, folder=self.folder)
        given = b"".join(map(bytes, map(memory.bytes_of, arrays)))
        done = run(program, self._architecture, self.cpu, given)
        if done.returncode == Status.UNSUPPORTED_CPU and self.cpu == "max":
            pytest.skip(f"neither this CPU nor qemu's can run {self.model.variants[0].target}")
        if done.returncode:
            raise RuntimeError(f"Status {done.returncode}: {done.stdout[-300:]} {done.stderr}")
        stream, results = bytearray(done.stdout), []

        def take(dtype, shape):
            size = np.dtype(dtype).itemsize * math.prod(shape)
            array = np.frombuffer(stream[:size], dtype).reshape(shape)
            del stream[:size]
            return array

        for place in (at for at in first.written if at < len(arrays)):
            arrays[place][...] = take(arrays[place].dtype, arrays[place].shape)
        for result in first.outputs:
            shape = take(np.int64, [int(take(np.int32, ()))]).tolist()
            array = take(first.dtype_of(result), shape)
            value = torch.from_numpy(array) if array.dtype.kind == "c" else to_tensor(array)
            results.append(value.item() if result.is_number else value)
        return saved_results.build(first.results, iter(results))

    def _body(self, point, extents, arrays):
        yield f"int64_t size = model_workspace_bytes({', '.join(extents)});"
        yield "if (size < 0) return MODEL_BAD_SIZES;"
        for at, x in enumerate(arrays):
            yield f"bytes[{at}] = fread(at[{at}] = fenced({x.nbytes}), 1, {x.nbytes}, stdin);"
        last = len(point.pointers) - len(point.measured)
        results = list(enumerate(point.pointers))[len(arrays) : last]
        for at, number in enumerate(point.measured, last):
            yield f"at[{at}] = shapes[{len(arrays) + number}];"
        for number, (at, (_, dtype, shape, _)) in enumerate(results):
            if extents:
                yield f"ranks[{at}] = model_shape({', '.join(extents)}, {number}, shapes[{at}]);"
            else:
                yield f"ranks[{at}] = {len(shape)};"
                yield from (f"shapes[{at}][{axis}] = {n};" for axis, n in enumerate(shape))
            yield f"bytes[{at}] = {np.dtype(dtype).itemsize};"
            yield f"for (int n = 0; n < ranks[{at}]; n++) bytes[{at}] *= shapes[{at}][n];"
            yield f"at[{at}] = fenced(bytes[{at}]);"
        passed = [*extents, *(f"at[{at}]" for at in range(len(point.pointers)))]
        if self.model.state:
            yield "void *state = fenced(MODEL_STATE_BYTES);"
            yield "model_reset(state);"
            passed.append("state")
        yield f"status = model_run({', '.join([*passed, 'fenced(size)'])});"
        yield "if (status) return fputs(model_error(status), stdout), status;"
        for at in (at for at in point.first.written if at < len(arrays)):
            yield f"fwrite(at[{at}], 1, bytes[{at}], stdout);"
        for at, (_, dtype, _, _) in results:
            yield f"bytes[{at}] = {np.dtype(dtype).itemsize};"
            yield f"for (int n = 0; n < ranks[{at}]; n++) bytes[{at}] *= shapes[{at}][n];"
            yield f"fwrite(&ranks[{at}], 4, 1, stdout);"
            yield f"fwrite(shapes[{at}], 8, ranks[{at}], stdout);"
            yield f"fwrite(at[{at}], 1, bytes[{at}], stdout);"
