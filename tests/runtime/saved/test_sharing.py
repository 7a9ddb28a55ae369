"""Programs in one file keep each tensor once, however they pack it."""

import gc
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.export import Dim

import eggfuse
from eggfuse.deployment import recipes
from eggfuse.egraph import interpreter, ops
from eggfuse.egraph.operators import sources
from eggfuse.runtime import features, memory
from eggfuse.runtime.saved import files
from eggfuse.runtime.saved.rearranging import Weights
from eggfuse.runtime.types import DType
from support.models import Net, assert_agrees


def block(m, x):
    mixed = m.q(x) * m.k(x)
    return m.out(mixed.relu() if x.shape[0] > 1 else mixed)


def net():
    return Net(block, q=nn.Linear(384, 500), k=nn.Linear(384, 500), out=nn.Linear(500, 384))


def weight_bytes(*models):
    return sum(x.nbytes for model in models for x in model.parameters())


@pytest.fixture
def allocated(monkeypatch):
    """The sizes of the blocks that are asked for from now on."""
    sizes, allocate = [], memory.allocate
    monkeypatch.setattr(memory, "allocate", lambda size: sizes.append(size) or allocate(size))
    return sizes


def test_a_program_for_other_sizes_is_repacked_at_its_first_call(tmp_path, allocated):
    model, path = net(), tmp_path / "model.egf"
    fast = eggfuse.optimize(model, randn(64, 384), dynamic_shapes=[({0: Dim("n", max=99)},)])
    fast.save(path)
    assert path.stat().st_size < 1.15 * weight_bytes(model)
    derived = sum(each.nbytes for each in files.read(path).variants[0].derived)
    assert derived > weight_bytes(model) / 2
    loaded = eggfuse.load(path)
    for rows, is_repacked in [(64, False), (1, True), (1, False), (7, False)]:
        want = fast(x := randn(rows, 384))
        allocated.clear()
        assert torch.equal(loaded(x), want)
        assert (max(allocated, default=0) >= derived) == is_repacked


def test_entry_points_share_by_contents_and_not_by_name(tmp_path):
    model, other, path = net(), net(), tmp_path / "model.egf"
    renamed = nn.Sequential(model)
    entries = {"step": renamed, "other": other}
    optimized = {name: eggfuse.optimize(each, randn(1, 384)) for name, each in entries.items()}
    eggfuse.optimize(model, randn(64, 384)).save(path, entries=optimized)
    assert path.stat().st_size < 1.1 * weight_bytes(model, other)
    loaded = eggfuse.load(path)
    for name, each in entries.items():
        assert_agrees(loaded[name], each, randn(1, 384))


def test_a_lesser_target_repacks_the_best_ones_weights_and_drops_them(tmp_path, monkeypatch):
    if features.host().architecture != "x86_64":
        pytest.skip("it needs two levels of this machine's architecture")
    model, path, x = net(), tmp_path / "model.egf", randn(64, 384)
    eggfuse.optimize(model, x).save(path, targets=["x86-64-v2", "x86-64-v4"])
    assert path.stat().st_size < 1.15 * weight_bytes(model)
    monkeypatch.setattr(features.Needs, "unmet", lambda needs: "no" * ("avx2" in needs.features))
    blocks, allocate = [], memory.allocate
    monkeypatch.setattr(memory, "allocate", lambda n: blocks.append(allocate(n)) or blocks[-1])
    loaded = eggfuse.load(path)
    apart, blocks[:] = weakref.ref(blocks[1].base), []
    gc.collect()
    assert loaded.target == "x86-64-v2" and apart() is None
    assert_agrees(loaded, model, x)


def shuffled(draw, x):
    """One random step of packing."""
    axis = draw.randrange(x.ndim)
    match draw.randrange(5):
        case 0:
            return x.permute(draw.sample(range(x.ndim), x.ndim))
        case 1:
            total, shape = x.type.elements, []
            for _ in range(draw.randrange(4)):
                shape.append(draw.choice([n for n in range(1, total + 1) if total % n == 0]))
                total //= shape[-1]
            return x.reshape((*shape, total))
        case 2:
            return ops.pad(x, [draw.randrange(3), draw.randrange(3)])
        case 3:
            return x.flip([axis])
    cut = draw.randint(0, x.shape[axis])
    return ops.cat([x.narrow(axis, cut, x.shape[axis] - cut), x.narrow(axis, 0, cut)], axis)


@pytest.mark.parametrize("dtype", [DType.int8, DType.float32], ids=str)
def test_any_packing_is_made_from_any_other(dtype):
    draw, tensor = random.Random(0), sources.weight(name="w", dtype=dtype, shape=(4, 6, 5))
    given = {tensor: np.arange(1, 121).astype(dtype.numpy).reshape(tensor.shape)}
    for _ in range(300):
        pair = [tensor, tensor]
        for _ in range(draw.randrange(6)):
            pair = [shuffled(draw, each) for each in pair]
        stored, wanted = map(memory.bytes_of, interpreter.evaluate(pair, given))
        made = recipes.rearranged(pair[1], recipes.recovered(pair[:1], [stored]).get)
        assert np.array_equal(Weights().value(made), wanted), pair
