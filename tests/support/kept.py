"""The model in the kept files. `python -m support.kept`, in tests/, keeps one of a new format."""

from pathlib import Path

import torch
from torch import nn
from torch.export import Dim

import eggfuse
from eggfuse.runtime.saved.container import VERSION

FOLDER = Path(__file__).resolve().parents[1] / "runtime" / "saved"
TARGETS = ["x86-64-v2", "x86-64-v4", "aarch64"]


class Kept(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(40.0).reshape(5, 8) / 16 - 1)
        self.register_buffer("calls", torch.tensor([3.0]))

    def forward(self, ids, *, scale=2):
        self.calls += 1
        scores = (self.table[ids] @ self.table.T * scale).sin()
        return {"scores": scores, "views": (scores.T, None), "calls": self.calls * 1}


if __name__ == "__main__":
    path = FOLDER / f"version{VERSION}.egf"
    assert not path.exists(), "a kept file is never replaced"
    shapes = {"ids": {0: Dim("length", min=2, max=4096)}, "scale": None}
    example = (torch.zeros(512, dtype=torch.int64),), {"scale": 2}
    program = torch.export.export(Kept(), *example, dynamic_shapes=shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # which would put this machine's paths in messages
    eggfuse.optimize(program, threads=2, strict=True).save(path, targets=TARGETS)
