"""Operators that once meant something else are read as they were meant, or refused."""

import numpy as np
import pytest

import eggfuse
from support.onnx_models import assert_matches, model, normal


@pytest.mark.parametrize(("opset", "shape"), [(6, (3, 1, 1)), (7, (3,))])
def test_a_slope_was_once_for_each_channel(opset, shape):
    slope, x = np.float32([1, 2, 3]), -np.ones((1, 3, 3, 3), np.float32)
    proto = model("(float[1, 3, 3, 3] x) => (y) { y = PRelu(x, s) }", opset, s=slope)
    np.testing.assert_array_equal(eggfuse.optimize(proto)(x), x * slope.reshape(shape))


@pytest.mark.parametrize("is_test", [0, 1])
def test_batch_norm_was_told_that_it_is_not_training(is_test):
    node = f"BatchNormalization<is_test={is_test}, epsilon=0.0>(x, one, zero, zero, one)"
    constants = {"one": np.ones(2, np.float32), "zero": np.zeros(2, np.float32)}
    proto, x = model(f"(float[5, 2] x) => (y) {{ y = {node} }}", 6, **constants), normal(5, 2)
    want = x if is_test else (x - x.mean(0)) / x.std(0)
    np.testing.assert_allclose(eggfuse.optimize(proto)(x), want, atol=1e-6)


def test_dropout_was_too():
    proto, x = model("(float[4] x) => (y) { y = Dropout<is_test=1>(x) }", 6), normal(4)
    np.testing.assert_array_equal(eggfuse.optimize(proto)(x), x)


@pytest.mark.parametrize(
    ("opset", "node", "reason"),
    [
        (6, "y = Add<broadcast=1, axis=0>(x, v)", "attribute"),
        (9, "y, a, b, c, d = BatchNormalization(x, v, v, v, v)", "statistics"),
    ],
)
def test_other_meanings_are_refused(opset, node, reason):
    proto = model(f"(float[2, 2] x, float[2] v) => (y) {{ {node} }}", opset)
    with pytest.raises(eggfuse.UnsupportedError, match=reason):
        eggfuse.optimize(proto)


SCAN = """y, z = Scan<num_scan_inputs=1, directions=[{}],
    body=b (float[3] h, float[3] r) => (g, o) {{
    g = Add(h, r)  o = Mul(g, r) }}>({}, start, x)"""


@pytest.mark.parametrize(
    ("opset", "body", "given"),
    [
        (
            7,
            "y = BatchNormalization<spatial=0>(x, m, m, m, v)",
            {"m": normal(4, 3), "v": normal(4, 3) ** 2},
        ),
        (7, "y = Upsample<scales=[1.0, 2.0, 1.5]>(x)", {}),
        (7, "y, z = TopK<k=2>(x)", {}),
        (8, SCAN.format(0, '""'), {"start": normal(2, 3)}),
        (8, SCAN.format(1, "n"), {"start": normal(2, 3), "n": [4, 2]}),
        (10, "y = Resize(x, s)", {"s": np.float32([1, 0.5, 0.7])}),
        (10, "y = Resize(x, s)", {"s": np.float32([1, 0.75, 2.5])}),
        (10, 'y = Resize<mode="linear">(x, s)', {"s": np.float32([1, 0.75, 0.7])}),
    ],
)
def test_opsets_from_7_match(opset, body, given):
    outputs, x = "y, z" if "z =" in body else "y", normal(2, 4, 3)
    proto = model(f"(float{list(x.shape)} x) => ({outputs}) {{ {body} }}", opset, **given)
    assert_matches(eggfuse.optimize(proto)(x), proto, x)


def test_a_group_norm_once_had_a_scale_for_each_group():
    text = "(float[2, 6, 3] x) => (y) { y = GroupNormalization<num_groups=3>(x, s, b) }"
    s, b, x = normal(3), normal(3, seed=1), normal(2, 6, 3)
    later = model(text, 21, s=s.repeat(2), b=b.repeat(2))
    assert_matches(eggfuse.optimize(model(text, 18, s=s, b=b))(x), later, x)


@pytest.mark.parametrize("shape", [(4,), (4, 2), (3, 4, 2)])
def test_gemm_now_takes_any_rank(shape):
    a, b, c = normal(*shape), normal(5, 4), normal(5)
    text = f"(float{list(shape)} a) => (y) {{ y = Gemm<transA=1, transB=1>(a, b, c) }}"
    want = (a.mT if a.ndim > 1 else a) @ b.T + c
    np.testing.assert_allclose(eggfuse.optimize(model(text, 29, b=b, c=c))(a), want, atol=1e-5)
