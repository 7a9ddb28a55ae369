"""An optimized model follows all the Python state that its capture read."""

import contextlib
import dataclasses
import functools
import os
import threading
import types
from configparser import ConfigParser
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import eggfuse
from support.models import Net, assert_agrees, checked, mlp

SHIFT = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 2.0


class Base(nn.Module):
    power = 2


class Settings(Base):
    """It reads a number from every kind of place."""

    def __init__(self):
        super().__init__()
        self._is_off, self.pool = False, nn.AvgPool1d((1,))
        self.config = types.SimpleNamespace(inner={"scales": [1.0, 2.0]}, unread=0, gain_1=3.0)
        self.slotted, self.table, self.kinds = Slotted(), np.ones(2), {"relu"}
        self.activation, self.number = functools.partial(F.leaky_relu, negative_slope=0.1), 1
        offset = 0.5

        def move(by=0.0):
            nonlocal offset
            offset += by
            return offset

        self.move, self.offset = move, lambda: offset

    @property
    def gain(self):
        return getattr(self.config, f"gain_{self.number}")

    def forward(self, x):
        y = self.activation(self.pool(x)) * self.config.inner["scales"][-1] + SHIFT
        y = y * self.slotted.scale * float(self.table[1]) * self.gain + self.offset()
        y = y**self.power + len(self.kinds) + getattr(self, "extra", 0)
        return -y if self._is_off or os.environ.get("NEGATE") else y


def assigning(path, value):
    def change(model, undo):
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, model)
        undo.enter_context(mock.patch.object(owner, name, value, create=not hasattr(owner, name)))

    return change


CHANGES = {
    "private flag": assigning("_is_off", True),
    "tuple": assigning("pool.stride", (2,)),
    "slot": assigning("slotted.scale", -1.0),
    "computed name": assigning("config.gain_1", 0.5),
    "absent attribute": assigning("extra", 3),
    "function": assigning("activation", torch.tanh),
    "forward of a layer": assigning("pool.forward", torch.sin),
    "class attribute": lambda _, undo: undo.enter_context(mock.patch.object(Base, "power", 3)),
    "library function": lambda _, undo: undo.enter_context(
        mock.patch.object(F, "avg_pool1d", lambda x, *_: x * 3)
    ),
    "tensor operator": lambda _, undo: undo.enter_context(
        mock.patch.object(torch.Tensor, "__pow__", lambda x, _: x + 1)
    ),
    "global": lambda _, undo: undo.enter_context(mock.patch.dict(globals(), SHIFT=4.0)),
    "environment": lambda _, undo: undo.enter_context(mock.patch.dict(os.environ, NEGATE="1")),
    "global hook": lambda _, undo: undo.enter_context(
        nn.modules.module.register_module_forward_hook(
            lambda module, _, y: y * 2 if isinstance(module, nn.AvgPool1d) else None
        )
    ),
    "nested list": lambda model, _: model.config.inner["scales"].append(-1.0),
    "set": lambda model, _: model.kinds.add("gelu"),
    "array": lambda model, _: model.table.fill(2),
    "keyword of a partial": lambda model, _: model.activation.keywords.update(negative_slope=2),
    "closure": lambda model, _: model.move(1),
}


@pytest.mark.parametrize("is_closure", [False, True])
def test_each_setting_is_followed_and_so_is_its_return(is_closure):
    model, x = Settings().eval(), randn(2, 4)
    fast = checked((lambda x: model(x)) if is_closure else model, x)
    for name, change in list(CHANGES.items())[is_closure::2]:
        with contextlib.ExitStack() as undo:
            before = model(x)
            change(model, undo)
            assert not model(x).equal(before), name
            assert_agrees(fast, model, x)
        assert_agrees(fast, model, x)


class Negate(nn.Module):
    def forward(self, x):
        return -x


def halve(module, _, y):
    return y / 2 if isinstance(module, Negate) else None


@pytest.mark.parametrize(
    "changed",
    [
        lambda layer: layer.register_forward_hook(halve),
        lambda layer: layer.register_forward_pre_hook(lambda _, args: args[0] + 1),
        lambda _: nn.modules.module.register_module_forward_hook(halve),
        lambda _: mock.patch.object(Negate, "forward", lambda _, x: x * 3),
    ],
)
def test_the_backend_follows_what_dynamo_alone_would_miss(changed):
    torch.compiler.reset()
    model, x = Net(lambda m, x: m.layer(x.sin()), layer=Negate()), randn(4)
    fast = torch.compile(model, backend="eggfuse")
    assert_agrees(fast, model, x)
    with changed(model.layer):
        assert_agrees(fast, model, x)
    assert_agrees(fast, model, x)


@pytest.mark.parametrize("is_backend", [False, True])
def test_a_global_hook_acts_once_on_each_of_the_models_modules(is_backend):
    torch.compiler.reset()
    model, x = Net(lambda m, x: m.layer(x.sin_()), layer=Negate()), randn(4)
    with nn.modules.module.register_module_forward_hook(lambda _, __, y: y + 1):
        if is_backend:  # a function, since Dynamo's own wrapper of a module would count too
            fast = torch.compile(lambda x: model(x), backend="eggfuse", options={"strict": True})
        else:
            fast = eggfuse.optimize(model, (x,))
        torch.testing.assert_close(fast(x.clone()), model(x.clone()))


def test_what_was_not_read_and_a_state_met_before_cost_no_compile(caplog):
    model, x = Settings().eval(), randn(2, 4)
    fast = checked(model, x)
    for step in range(6):
        model.config.unread, model.steps_done, model._is_off = step, step, bool(step % 2)
        assert_agrees(fast, model, x)
    assert caplog.text.count("compiling again") == 1
    assert "self._is_off" in caplog.text


@pytest.mark.parametrize(("old", "new"), [(1, 1.0), (0.0, -0.0), (1, True)])
def test_values_that_compare_equal_are_told_apart(old, new):
    model = Net(lambda m, x: (x + m.value, 1 / torch.full((1,), m.value)))
    model.value, x = old, torch.ones(2, dtype=torch.bool)
    fast = checked(model, x)
    model.value = new
    assert_agrees(fast, model, x)


def test_a_module_that_a_function_closes_over_is_followed_into_training_and_back():
    model, x = nn.Sequential(mlp(), nn.Dropout()).eval(), randn(4, 16)
    fast = checked(lambda x: model(x), x)
    model.train()
    with pytest.raises(eggfuse.CaptureError, match=r"eval\(\)"):
        fast(x)
    assert_agrees(fast, model.eval(), x)


def test_a_tensor_whose_value_python_read_is_followed():
    model = Net(
        lambda m, x: x * float(m.scale) if m.is_on else x, scale=randn(()), is_on=torch.tensor(True)
    )
    fast, x = checked(model, randn(3)), randn(3)
    for change in (model.scale.data.neg_, model.is_on.logical_not_):
        change()
        assert_agrees(fast, model, x)


def test_state_outside_the_models_own_classes_is_followed():
    event, parser, octets, layer = threading.Event(), ConfigParser(), bytearray(1), nn.Linear(3, 3)
    parser.read_dict({"model": {"gain": 2}})
    settings = functools.lru_cache(lambda: types.SimpleNamespace(shift=1))

    def model(x):
        y = layer(x) * parser.getint("model", "gain") + settings().shift + event.is_set()
        return y + octets[0] + layer.weight.requires_grad + getattr(layer.bias, "tag", 0)

    x = randn(3)
    model(x)
    fast = checked(model, x)
    for change in (
        event.set,
        lambda: parser.set("model", "gain", "3"),
        lambda: octets.insert(0, 2),
        lambda: setattr(settings(), "shift", 5),
        settings.cache_clear,
        lambda: layer.requires_grad_(False),
        lambda: setattr(layer.bias, "tag", 4),
    ):
        before = model(x)
        change()
        assert not model(x).equal(before)
        assert_agrees(fast, model, x)


def test_what_cannot_be_watched_is_refused():
    x = randn(4, 16)
    with pytest.raises(eggfuse.CaptureError, match="TorchScript"):
        eggfuse.optimize(torch.jit.trace(mlp(), x), (x,))
    x.gain = 2
    with pytest.raises(eggfuse.CaptureError, match="attribute gain of a tensor argument"):
        eggfuse.optimize(lambda x: x * getattr(x, "gain", 1), (x,))


def test_adapters_can_be_switched_off_and_merged():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(r=2, target_modules=["0", "2"], init_lora_weights=False)
    model, x = peft.get_peft_model(mlp(), lora).eval(), randn(4, 16)
    fast = checked(model, x)
    with model.disable_adapter():
        assert_agrees(fast, model, x)
        without = fast(x)
    assert_agrees(fast, model, x)
    assert not torch.allclose(fast(x), without)
    model.merge_adapter()
    assert_agrees(fast, model, x)
