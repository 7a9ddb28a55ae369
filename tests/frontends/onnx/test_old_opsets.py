"""Operators that once meant something else are read as they were meant, or refused."""

import numpy as np
import pytest

import eggfuse
from support.onnx_models import model, normal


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
        (6, "y = Dropout(x)", "training mode"),
        (6, "y = Add<broadcast=1, axis=0>(x, v)", "attribute"),
        (9, "y, a, b, c, d = BatchNormalization(x, v, v, v, v)", "statistics"),
    ],
)
def test_other_meanings_are_refused(opset, node, reason):
    proto = model(f"(float[2, 2] x, float[2] v) => (y) {{ {node} }}", opset)
    with pytest.raises(eggfuse.UnsupportedError, match=reason):
        eggfuse.optimize(proto)
