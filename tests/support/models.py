"""Small models, and the check of a compiled one against eager."""

import torch
from torch import nn
from torch.utils import _pytree as pytree

import eggfuse

ERROR_LIMIT = 1e-5  # of the largest output


class Net(nn.Module):
    """Calls `body(self, *args)`. Modules, parameters and tensors become its attributes."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)
        self.eval()

    def forward(self, *args):
        return self.body(self, *args)


def batch_norm(channels):
    """A fresh one is nearly the identity, which would hide a wrong fold."""
    norm = nn.BatchNorm2d(channels).eval()
    for tensor in (norm.weight, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    for tensor in (norm.bias, norm.running_mean):
        nn.init.normal_(tensor)
    return norm


def residual_block(channels=32, size=3):
    return Net(
        lambda m, x, skip: torch.relu(m.norm(m.conv(x)) + skip),
        conv=nn.Conv2d(channels, channels, size, padding=size // 2),
        norm=batch_norm(channels),
    )


def mlp(width=16):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)).eval()


def assert_matches(got, want):
    """The same structure, types and shapes; floats within the limit and all else exactly."""
    (results, structure), (wanted, expected) = map(pytree.tree_flatten, (got, want))
    assert structure == expected
    for place, (result, value) in enumerate(zip(results, wanted, strict=True)):
        if not isinstance(value, torch.Tensor):
            assert (type(result), result) == (type(value), value)
            continue
        limit = 0
        if value.is_floating_point() and value.numel():
            limit = ERROR_LIMIT * value.detach().nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(
            result, value, rtol=0, atol=limit, equal_nan=True, msg=f"Result {place}: {{}}".format
        )


def assert_agrees(fast, model, *args, **kwargs):
    with torch.no_grad():
        assert_matches(fast(*args, **kwargs), model(*args, **kwargs))


def checked(model, *args, **options):
    """Compiles with no fallbacks, and checks the result on other values than the example's."""
    examples = [torch.zeros_like(x) if isinstance(x, torch.Tensor) else x for x in args]
    fast = eggfuse.optimize(model, examples, **{"strict": True, **options})
    assert fast._runner.is_current(), "every call would capture the model again"
    assert_agrees(fast, model, *args)
    return fast
