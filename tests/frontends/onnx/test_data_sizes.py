"""ONNX graphs whose sizes depend on data, or that draw random numbers."""

import re

import numpy as np
import pytest

import eggfuse
from support.onnx_models import assert_matches, model, normal

NUMBERS = {
    f"{kind}{str(n).replace('-', 'm')}": np.array(n, dtype).reshape(shape)
    for n in (-2, -1, 0, 1, 2, 3, 99)
    for kind, dtype, shape in (("i", int, ()), ("v", int, 1), ("f", np.float32, ()))
}
# `n` and the vector `k` count the rows that begin with a positive number, and `rows` are those.
COUNTED = """first = Gather<axis=1>(x, i0)  mask = Greater(first, f0)  ones = Cast<to=7>(mask)
    n = ReduceSum<keepdims=0>(ones)  k = Unsqueeze(n, v0)  rows = Compress<axis=0>(x, mask)"""
BODIES = {
    "nonzero": "p = Greater(x, f0)  y = NonZero(p)",
    "assigned": """p = Greater(x, f0)  at = NonZero(p)  t = Transpose(at)  g = GatherND(x, t)
        e = Exp(g)  y = ScatterND(x, t, e)""",
    "reshaped": """s = Shape<end=1>(rows)  to = Concat<axis=0>(s, v2, v2)  r = Reshape(rows, to)
        y = Softmax(r)""",
    "sliced rows": """a = Slice(rows, v1, v3, v0)  b = Slice(rows, vm2, v99, v0)
        y = Concat<axis=0>(a, b)""",
    "reversed rows": "m = Neg(v99)  y = Slice(rows, vm1, m, v0, vm2)",
    "unique": "r = Round(rows)  a, b, c, d = Unique<sorted=0>(r)  y = Concat<axis=0>(b, c, d)",
    "range": "y = Range(i0, n, i1)",
    "falling range": "y = Range(n, i2, im2)",
    "float range": "f = Cast<to=1>(n)  h = Div(f1, f2)  y = Range(fm1, f, h)",
    "slice": "s = Sub(k, v3)  y = Slice(x, s, v99, v0, v2)",
    "slice backwards": "s = Sub(k, v3)  y = Slice(x, k, s, v0, vm1)",
    "filled": "s = Concat<axis=0>(k, v3)  z = ConstantOfShape(s)  y = Add(z, f2)",
    "expanded": "s = Concat<axis=0>(k, v1, v1)  y = Expand(x, s)",
    "tiled": "s = Concat<axis=0>(v1, k)  y = Tile(x, s)",
    "many axes": "s = Concat<axis=0>(k, k, k, k, k)  y = ConstantOfShape(s)",
    "padded": "d = Sub(k, v2)  s = Concat<axis=0>(v1, d, k, v0)  y = Pad(x, s, f3)",
    "top": "y, z = TopK<axis=0>(x, k)",
    "split": """s = Shape<end=1>(x)  d = Sub(s, k)  l = Concat<axis=0>(k, d)
        q = SplitToSequence(x, l)  y = SequenceAt(q, i1)""",
    "branch": """c = Equal(n, i0)  y = If(c) <then_branch = a () => (r) { r = Neg(x) },
        else_branch = b () => (r) { g = Gather(rows, v0)  r = Concat<axis=0>(rows, g) }>""",
    "loop": """yes = Less(f0, f1)  y = Loop(n, yes) <body = b (int64 i, bool go) => (on, r) {
        r = Gather(x, i)  on = Identity(go) }>""",
    "suppressed": """b = Unsqueeze(x, v0)  t = Transpose<perm=[0, 2, 1]>(b)  h = Div(f1, f99)
        y = NonMaxSuppression(b, t, v3, h, f0)""",
}


def built(body, inputs="float[m, 4] x", outputs="y"):
    used = {name: NUMBERS[name] for name in set(re.findall(r"\w+", body)) & NUMBERS.keys()}
    return model(f"({inputs}) => ({outputs}) {{ {body} }}", **used)


@pytest.mark.parametrize("name", BODIES)
def test_one_program_serves_any_data(name):
    proto = built(f"{COUNTED}  {BODIES[name]}")
    fast, x = eggfuse.optimize(proto), normal(9, 4)
    empty = [] if name in ("reshaped", "loop") else [-np.abs(x)]  # ONNX Runtime loses their shapes
    for each in (x, np.abs(normal(20, 4)), np.abs(x[:1]), *empty):
        assert_matches(fast(each), proto, each)
    assert len(fast._programs) == 1


def test_a_size_that_an_input_gives_is_measured_too(tmp_path):
    proto = built("r = Range(i0, n, i1)  y = Mul(r, r)", "int64 n")
    eggfuse.optimize(proto).save(tmp_path / "squares.egf")
    loaded = eggfuse.load(tmp_path / "squares.egf")
    for n in (3, -1, 1000):
        np.testing.assert_array_equal(loaded(np.array(n)), np.arange(n) ** 2)


def test_it_is_compiled_in_if_it_might_broadcast():
    proto = built("z = ConstantOfShape(s)  y = Add(x, z)", "float[3] x, int64[1] s")
    fast = eggfuse.optimize(proto)
    for n in (3, 1):
        assert_matches(fast(normal(3), np.array([n])), proto, normal(3), np.array([n]))


def test_an_index_into_nothing_raises():
    fast = eggfuse.optimize(built(f"{COUNTED}  y = Gather(rows, i0)"))
    with pytest.raises(IndexError, match="Gather at node 'y'"):
        fast(-np.ones((3, 4), np.float32))


def test_a_voice_whose_length_comes_from_durations(tmp_path):
    proto = model(
        """(float[1, 4, n] x, float[1] speed) => (y) {
        e = Exp(x)  s = ReduceSum<keepdims=0>(e, both)  d = Div(s, speed)  r = Ceil(d)
        c = Clip(r, one)  whole = Cast<to=7>(c)  ends = CumSum(whole, i0)  starts = Sub(ends, whole)
        total = Gather(ends, im1)  t = Range(i0, total, i1)
        a = Unsqueeze(starts, v1)  b = Unsqueeze(ends, v1)  after = GreaterOrEqual(t, a)
        before = Less(t, b)  on = And(after, before)  path = Cast<to=1>(on)
        frames = MatMul(x, path)  fine = Resize(frames, , up)
        coarse = Resize<mode="linear">(fine, , down)
        h = Add(frames, coarse)  y = ConvTranspose<strides=[4], pads=[2, 2]>(h, w) }""",
        **{name: NUMBERS[name] for name in ("i0", "i1", "im1", "v1")},
        both=[0, 1],
        one=np.float32(1),
        up=np.float32([1, 1, 3]),
        down=np.float32([1, 1, 1 / 3]),
        w=normal(4, 2, 8),
    )
    fast = eggfuse.optimize(proto)
    assert any(step.flops for step in fast.profile(normal(1, 4, 5), np.float32([1])).steps)
    fast.save(tmp_path / "voice.egf")
    loaded = eggfuse.load(tmp_path / "voice.egf")
    for n, speed in ((5, 1.0), (1, 99.0), (30, 0.2)):
        inputs = normal(1, 4, n), np.float32([speed])
        assert_matches(loaded(*inputs), proto, *inputs)


@pytest.mark.parametrize(
    ("body", "mean", "deviation"),
    [
        ("y = RandomNormalLike<mean=2.0, scale=3.0>(x)", 2, 3),
        ("y = RandomNormal<shape=[2, 10000], dtype=11>()", 0, 1),
        ("y = RandomUniformLike<low=1.0, high=3.0>(x)", 2, 3**-0.5),
        ("y = RandomUniform<shape=[2, 10000], dtype=10>()", 0.5, 12**-0.5),
        ("y = Bernoulli(x)", 0.2, 0.4),
        ("t = Less(f0, f1)  r = Div(f2, f3)  y = Dropout(x, r, t)", 0.2, 0.08**0.5),
        (
            "r = Range(f0, f2, f1)  l = Unsqueeze(r, v0)  y = Multinomial<sample_size=20000>(l)",
            0.731,
            0.443,
        ),
    ],
)
def test_draws_have_their_distributions(body, mean, deviation):
    fast, x = eggfuse.optimize(built(body, "float[2, n] x")), np.full((2, 10000), 0.2, np.float32)
    fast.seed(1)
    y = fast(x).astype(float)
    assert y.size == x.size and not np.array_equal(fast(x), y)
    assert abs(y.mean() - mean) < 0.03 * deviation and abs(y.std() / deviation - 1) < 0.03


def test_a_seed_repeats_draws_and_each_turn_has_its_own(tmp_path):
    body = """yes = Less(f0, f1)  own = RandomNormalLike<seed=5.0>(x)
        y = Loop(i3, yes) <body = b (int64 i, bool go) => (on, r) {
            r = RandomNormalLike(x)  on = Identity(go) }>"""
    fast, x = eggfuse.optimize(built(body, "float[4] x", "y, own")), normal(4)
    fast.save(tmp_path / "noise.egf")
    fast.seed(7)
    (y, own), (again, _) = fast(x), eggfuse.load(tmp_path / "noise.egf", seed=7)(x)
    assert np.array_equal(y, again) and len(np.unique(y)) == y.size
    fast.seed(8)
    other, same = fast(x)
    assert np.array_equal(same, own) and not np.array_equal(other, y)
