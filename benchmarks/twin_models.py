"""The models that `twins.py` drives, and the things that may be done to them between calls.

Every stage takes and gives [batch, WIDTH, rows, columns], and keeps a batch's samples apart.
"""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH = 16


class Stage(nn.Module):
    """Its parts come before its state, which is all that a call may change."""

    def __init__(self, body: Callable[[Any, Tensor], Tensor], **parts: nn.Module) -> None:
        super().__init__()
        self.body, self._is_skipped = body, False
        self.config = types.SimpleNamespace(scale=0.5, axes=(2, 3), options={"gate": "tanh"})
        for name, part in parts.items():
            self.add_module(name, part)
        self.register_buffer("running", torch.zeros(()))
        self.last: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        return x if self._is_skipped else self.body(self, x)


def _norm() -> nn.Module:
    norm = nn.BatchNorm2d(WIDTH)
    for tensor in (norm.weight, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    nn.init.normal_(norm.running_mean)
    return norm


def _over_channels(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return function(x.movedim(1, -1)).movedim(-1, 1)


def _attend(stage: Any, x: Tensor) -> Tensor:
    rows = x.permute(0, 3, 2, 1)
    return F.scaled_dot_product_attention(stage.query(rows), rows, rows).permute(0, 3, 2, 1)


def _standardise(stage: Any, x: Tensor) -> Tensor:
    axes = (1, *stage.config.axes)
    return (x - x.mean(axes, keepdim=True)) / (x.var(axes, keepdim=True) + 1e-3).sqrt()


def _zero_a_view_or_a_copy(_: Any, x: Tensor) -> Tensor:
    y = x + 1
    y.flatten(1, 2)[:, 0] = 0
    return y


def _average(stage: Any, x: Tensor) -> Tensor:
    stage.running.mul_(0.5).add_(x[0].tanh().nan_to_num().mean())
    return x + stage.running


def _rebind(stage: Any, x: Tensor) -> Tensor:
    old, stage.running = stage.running, x[0].tanh().nan_to_num().amax()
    return x - old


def _stream(stage: Any, x: Tensor) -> Tensor:
    y = x if stage.last is None else x + stage.last[:, None, None]
    stage.last = y[0, :, 0, 0].tanh().nan_to_num()
    return y


def _linear(outputs: int = WIDTH, inputs: int = WIDTH) -> nn.Module:
    return nn.Linear(inputs, outputs)


STAGES: dict[str, Callable[[], Stage]] = {
    "scale": lambda: Stage(lambda s, x: x * s.config.scale),
    "gate": lambda: Stage(lambda s, x: x * getattr(torch, s.config.options["gate"])(x)),
    "linear": lambda: Stage(lambda s, x: _over_channels(s.layer, x), layer=_linear()),
    "low rank": lambda: Stage(
        lambda s, x: _over_channels(lambda y: s.up(s.down(y)) * s.config.scale + y, x),
        down=_linear(outputs=2),
        up=_linear(inputs=2),
    ),
    "convolution": lambda: Stage(
        lambda s, x: s.norm(s.layer(x)).relu(),
        layer=nn.Conv2d(WIDTH, WIDTH, 3, padding=1),
        norm=_norm(),
    ),
    "norm first": lambda: Stage(
        lambda s, x: s.layer(s.norm(x)), layer=nn.Conv2d(WIDTH, WIDTH, 1), norm=_norm()
    ),
    "layer norm": lambda: Stage(
        lambda s, x: _over_channels(lambda y: s.layer(s.norm(y)), x),
        layer=_linear(),
        norm=nn.LayerNorm(WIDTH),
    ),
    "attention": lambda: Stage(_attend, query=_linear()),
    "softmax": lambda: Stage(lambda _, x: x.softmax(2)),
    "standardise": lambda: Stage(_standardise),
    "running sum": lambda: Stage(lambda _, x: x.cumsum(2)),
    "write if dense": lambda: Stage(lambda _, x: x.contiguous().mul_(2)),
    "view or copy": lambda: Stage(_zero_a_view_or_a_copy),
    "view": lambda: Stage(lambda _, x: x.view(x.shape[0], -1).neg().view(x.shape)),
    "channels last": lambda: Stage(lambda _, x: x.contiguous(memory_format=torch.channels_last)),
    "average": lambda: Stage(_average),
    "rebind": lambda: Stage(_rebind),
    "stream": lambda: Stage(_stream),
}


def build(names: Sequence[str]) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(*(STAGES[name]() for name in names)).eval()


def _fused_step(stage: Any) -> None:
    for weight in stage.parameters():
        weight.grad = torch.randn_like(weight)
        torch.optim.AdamW([weight], lr=0.1, fused=True).step()
        weight.grad = None


def _load(stage: Any) -> None:
    with torch.inference_mode():
        stage.load_state_dict({name: x.flip(-1) for name, x in stage.state_dict().items()})


def _gather_statistics(stage: Any) -> None:
    if isinstance(norm := getattr(stage, "norm", None), nn.BatchNorm2d):
        norm.train()(torch.randn(2, WIDTH, 3, 3) + 1)
        norm.eval()


def _replace_weights(stage: Any) -> None:
    for part in stage.children():
        part.weight = nn.Parameter(torch.randn_like(part.weight) / 4)


def _each_weight(write: Callable[[Tensor], Any]) -> Callable[[Any], Any]:
    return lambda stage: [write(weight) for weight in stage.parameters()]


def _toggle(table: dict[str, Any], key: str, first: Any, second: Any) -> None:
    table[key] = second if table[key] == first else first


def _halve(_: nn.Module, __: Any, y: Tensor) -> Tensor:
    return y / 2


def _toggle_hook(stage: Any) -> None:
    if stage._forward_hooks:
        stage._forward_hooks.clear()
    else:
        stage.register_forward_hook(_halve)


CHANGES: dict[str, Callable[[Any], Any]] = {
    "in place": _each_weight(lambda weight: weight.neg_()),
    "data": _each_weight(lambda weight: weight.data.view(-1)[-1].add_(1)),
    "new data": _each_weight(lambda weight: setattr(weight, "data", weight.data.flip(0))),
    "numpy": _each_weight(lambda weight: weight.detach().numpy()[:1].fill(0.25)),
    "shared memory": lambda stage: stage.share_memory(),
    "fused optimizer": _fused_step,
    "state dict": _load,
    "statistics": _gather_statistics,
    "new weights": _replace_weights,
    "private flag": lambda stage: _toggle(vars(stage), "_is_skipped", False, True),
    "config number": lambda stage: _toggle(vars(stage.config), "scale", 0.5, -3),
    "config tuple": lambda stage: _toggle(vars(stage.config), "axes", (2, 3), (2,)),
    "config item": lambda stage: _toggle(stage.config.options, "gate", "tanh", "sigmoid"),
    "function": lambda stage: setattr(stage, "body", lambda _, x: x.abs()),
    "hook": _toggle_hook,
    "state written": lambda stage: stage.running.fill_(2),
    "state replaced": lambda stage: setattr(stage, "running", torch.tensor(-1.0)),
    "state reset": lambda stage: setattr(stage, "last", None),
}
