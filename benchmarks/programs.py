"""Programs as people write them, for `benchmarks.experts` and `benchmarks.ablation`.

Another file may stand in for this one. It lists, as PAIRS and STREAMS, functions that return
tuples with the fields of a Pair and of a Stream.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Function = Callable[..., Any]


class Pair(NamedTuple):
    written: Function
    expert: Function  # the same values, as an expert would compute them
    inputs: tuple[Tensor, ...]


class Stream(NamedTuple):
    written: Function
    inputs: tuple[Tensor, ...]
    megabytes: float  # of an inner tensor that need never be stored
    multiply_adds: int  # that no form of it avoids


def _normal(*shapes: tuple[int, ...]) -> tuple[Tensor, ...]:
    return tuple(map(torch.randn, shapes))


def _weight(*shape: int) -> Tensor:
    return torch.randn(shape) / (torch.Size(shape[1:]).numel()) ** 0.5


def linear_attention() -> Pair:
    return Pair(
        lambda q, k, v: q @ k.mT @ v, lambda q, k, v: q @ (k.mT @ v), _normal(*[(4, 1024, 64)] * 3)
    )


def last_token() -> Pair:
    w = _weight(8000, 512)
    return Pair(
        lambda x: F.linear(x, w)[:, -1], lambda x: F.linear(x[:, -1], w), _normal((1, 128, 512))
    )


def upsampling() -> Pair:
    w = _weight(128, 512, 1, 1)
    return Pair(
        lambda x: F.conv2d(F.interpolate(x, scale_factor=2), w).relu(),
        lambda x: F.interpolate(F.conv2d(x, w).relu(), scale_factor=2),
        _normal((1, 512, 28, 28)),
    )


def adapter() -> Pair:
    w, a, b = _weight(768, 768), _weight(256, 768), _weight(768, 256)
    merged = w + 0.5 * b @ a
    return Pair(
        lambda x: F.linear(x, w) + 0.5 * F.linear(F.linear(x, a), b),
        lambda x: F.linear(x, merged),
        _normal((256, 768)),
    )


def branches() -> Pair:
    wide, point = _weight(64, 64, 3, 3), _weight(64, 64, 1, 1)
    merged = wide + F.pad(point + torch.eye(64)[:, :, None, None], [1] * 4)
    return Pair(
        lambda x: (F.conv2d(x, wide, padding=1) + F.conv2d(x, point) + x).relu(),
        lambda x: F.conv2d(x, merged, padding=1).relu(),
        _normal((1, 64, 56, 56)),
    )


def pooling() -> Pair:
    w = _weight(256, 512, 1, 1)
    return Pair(
        lambda x: F.avg_pool2d(F.conv2d(x, w), 2),
        lambda x: F.conv2d(F.avg_pool2d(x, 2), w),
        _normal((1, 512, 28, 28)),
    )


def all_pairs() -> Pair:
    w = _weight(128, 256)
    first, second = (half.contiguous() for half in w.chunk(2, 1))

    def written(x: Tensor) -> Tensor:
        pairs = torch.cat([x[:, None].expand(64, 64, -1), x[None].expand(64, 64, -1)], -1)
        return F.linear(pairs, w).relu().sum(1)

    def expert(x: Tensor) -> Tensor:
        return (F.linear(x, first)[:, None] + F.linear(x, second)[None]).relu().sum(1)

    return Pair(written, expert, _normal((64, 128)))


def attention() -> Pair:
    return Pair(
        lambda q, k, v: (torch.einsum("bhqd,bhkd->bhqk", q, k) / 8).softmax(-1) @ v,
        F.scaled_dot_product_attention,
        _normal(*[(1, 4, 1024, 64)] * 3),
    )


def trace() -> Pair:
    return Pair(
        lambda a, b: torch.einsum("bii->b", a @ b),
        lambda a, b: (a * b.mT).sum((1, 2)),
        _normal((8, 320, 200), (8, 200, 320)),
    )


def diagonal_scaling() -> Pair:
    return Pair(
        lambda d, a: torch.diag(d) @ a @ torch.diag(d),
        lambda d, a: d[:, None] * a * d,
        _normal((701,), (701, 701)),
    )


def mean_similarity() -> Pair:
    return Pair(
        lambda x, y: torch.einsum("id,jd->ij", x, y).mean(1),
        lambda x, y: x @ y.mean(0),
        _normal((3000, 96), (2500, 96)),
    )


def tensor_train() -> Pair:
    def expert(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        half = torch.einsum("nij,jrl->nirl", x.view(-1, 32, 40), b)
        return torch.einsum("nirl,ikr->nkl", half, a).flatten(1)

    return Pair(
        lambda x, a, b: x @ torch.einsum("ikr,jrl->ijkl", a, b).reshape(32 * 40, 36 * 48),
        expert,
        _normal((50, 32 * 40), (32, 36, 3), (40, 3, 48)),
    )


def causal_mask() -> Pair:
    def written(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        at = torch.arange(q.shape[-2])
        return (q @ k.mT * 48**-0.5).masked_fill(at > at[:, None], -torch.inf).softmax(-1) @ v

    return Pair(
        written,
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        _normal(*[(1, 3, 1531, 48)] * 3),
    )


def block_mask() -> Pair:
    mask = torch.block_diag(*torch.ones(16, 192, 192)).bool()

    def expert(*operands: Tensor) -> Tensor:
        blocks = (each.view(2, 16, 192, 32) for each in operands)
        return F.scaled_dot_product_attention(*blocks).view(1, 2, 3072, 32)

    return Pair(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask),
        expert,
        _normal(*[(1, 2, 3072, 32)] * 3),
    )


def squared_distances() -> Pair:
    return Pair(
        lambda x, y: (x[:, None] - y).square().sum(-1),
        lambda x, y: x.square().sum(-1, True) + y.square().sum(-1) - 2 * x @ y.T,
        _normal((701, 96), (1000, 96)),
    )


def running_mean() -> Pair:
    def written(x: Tensor) -> Tensor:
        earlier = torch.ones(1024, 1024).tril()
        return earlier / earlier.sum(1, True) @ x

    counts = torch.arange(1, 1025)[:, None]
    return Pair(written, lambda x: x.cumsum(1) / counts, _normal((4, 1024, 64)))


def causal_linear_attention() -> Pair:
    def expert(*tensors: Tensor) -> Tensor:
        q, k, v = (x.view(3, -1, 64, 64) for x in tensors)
        earlier = F.pad((k.mT @ v).cumsum(1), (0, 0, 0, 0, 1, -1))
        return ((q @ k.mT).tril() @ v + q @ earlier).flatten(1, 2)

    return Pair(lambda q, k, v: (q @ k.mT).tril() @ v, expert, _normal(*[(3, 4096, 64)] * 3))


def _stream(written: Function, inner: int, depth: int, *shapes: tuple[int, ...]) -> Stream:
    """Each of the `inner` floats takes `depth` multiply-adds, to make and to use."""
    return Stream(written, _normal(*shapes), 4 * inner / 1e6, inner * depth)


def _squared_distances(x: Tensor, y: Tensor) -> Tensor:
    return x.square().sum(-1)[..., None] - 2 * x @ y.mT + y.square().sum(-1)[..., None, :]


def top_k_search() -> Stream:
    def written(queries: Tensor, items: Tensor) -> Tensor:
        return (queries @ items.T).topk(10).values

    return _stream(written, 1000 * 50021, 96, (1000, 96), (50021, 96))


def k_means() -> Stream:
    def written(points: Tensor, centres: Tensor) -> Tensor:
        return _squared_distances(points, centres).argmin(1)

    return _stream(written, 60000 * 1000, 48, (60000, 48), (1000, 48))


def chamfer() -> Stream:
    def written(x: Tensor, y: Tensor) -> Tensor:
        distances = _squared_distances(x, y)
        return distances.amin(2).mean(1) + distances.amin(1).mean(1)

    return _stream(written, 2 * 5000 * 6007, 64, (2, 5000, 64), (2, 6007, 64))


def kernel_density() -> Stream:
    def written(x: Tensor, samples: Tensor) -> Tensor:
        return (-_squared_distances(x, samples) / 160).exp().mean(1)

    return _stream(written, 7001 * 9000, 80, (7001, 80), (9000, 80))


def log_partition() -> Stream:
    w, bias = _weight(50257, 96), torch.randn(50257)
    return _stream(lambda x: F.linear(x, w, bias).logsumexp(-1), 3 * 333 * 50257, 96, (3, 333, 96))


def contrastive_loss() -> Stream:
    def written(images: Tensor, texts: Tensor) -> Tensor:
        logits = F.normalize(images) @ F.normalize(texts).T / 0.07
        labels = torch.arange(len(logits))
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2

    return _stream(written, 7168 * 7168, 128, (7168, 128), (7168, 128))


def sigmoid_attention() -> Stream:
    def written(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (q @ k.mT / 80**0.5 - 8).sigmoid() @ v

    return _stream(written, 6 * 3001 * 3001, 160, *[(2, 3, 3001, 80)] * 3)


def relu_attention() -> Stream:
    def written(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        weights = torch.einsum("qhd,khd->hqk", q, k).relu().square() / len(k)
        return torch.einsum("hqk,khc->qhc", weights, v)

    return _stream(written, 4 * 2000 * 7000, 128, (2000, 4, 32), (7000, 4, 32), (7000, 4, 96))


def masked_squared_attention() -> Stream:
    """Only half of the products are needed."""
    shapes = [(3, 4500, 64)] * 3
    return _stream(lambda q, k, v: (q @ k.mT).square().tril() @ v, 3 * 4500 * 4500, 64, *shapes)


def residual_mlp() -> Stream:
    up, down = _weight(1536, 48), _weight(48, 1536)

    def written(x: Tensor) -> Tensor:
        return x + F.linear(F.linear(F.layer_norm(x, (48,)), up).relu().square(), down)

    return _stream(written, 5 * 8191 * 1536, 96, (5, 8191, 48))


PAIRS = [
    *(linear_attention, last_token, upsampling, adapter, branches, pooling, all_pairs, attention),
    *(trace, diagonal_scaling, mean_similarity, tensor_train, causal_mask, block_mask),
    *(squared_distances, running_mean, causal_linear_attention),
]
STREAMS = [
    *(top_k_search, k_means, chamfer, kernel_density, log_partition, contrastive_loss),
    *(sigmoid_attention, relu_attention, masked_squared_attention, residual_mlp),
]
