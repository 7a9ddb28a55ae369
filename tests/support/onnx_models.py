"""Small ONNX models from text, and ONNX Runtime's results for them."""

import os

import numpy as np
import onnx
import pytest


def model(text, opset=21, functions="", **initializers):
    """`text` is a graph in ONNX's own syntax, from its signature on."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]>'
    made = onnx.parser.parse_model(f"{header} model {text} {functions}")
    made.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in initializers.items()
    )
    return made


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def expected(proto, *inputs):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(
        None, {at.name: x for at, x in zip(session.get_inputs(), inputs, strict=True)}
    )


def assert_matches(results, proto, *inputs):
    results = results if isinstance(results, tuple | list) else [results]
    for got, want in zip(results, expected(proto, *inputs), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)
