"""Whole ONNX graphs against ONNX Runtime: symbolic sizes, control flow, functions and settings."""

import numpy as np
import pytest

import eggfuse
from benchmarks.onnx_nodes import interpreted
from eggfuse.egraph.operators import control
from eggfuse.frontends import onnx
from support.onnx_models import assert_matches, model, normal


def imported(proto, *inputs):
    return onnx.import_model(onnx.Model(proto), inputs or None, {})


def operators(proto, *inputs):
    return {term.op.name for term in imported(proto, *inputs).graph.terms}


SHAPED = {
    "heads": """
        s = Shape(x)  lead = Slice(s, v0, v2)  to = Concat<axis=0>(lead, v2, vm1)
        r = Reshape(x, to)  y = Transpose<perm=[0, 2, 1, 3]>(r)""",
    "rows": """
        s = Shape(x)  b = Gather(s, i0)  n = Gather(s, i1)  m = Mul(b, n)  u = Unsqueeze(m, v0)
        to = Concat<axis=0>(u, vm1)  y = Reshape(x, to)""",
    "expand": """
        s = Shape<end=2>(x)  t = Concat<axis=0>(s, vm1)  k = Shape(t)
        ones = ConstantOfShape<value=int64[1] {1}>(k)  free = Equal(t, vm1)
        to = Where(free, ones, t)  e = Expand(w, to)  y = Add(x, e)""",
    "positions": """
        s = Shape(x)  n = Gather(s, i1)  r = Range(i0, n, i1)  f = Cast<to=1>(r)
        u = Unsqueeze(f, v1)  y = Mul(x, u)""",
    "table": "n = Shape<start=1, end=2>(x)  p = Slice(table, v0, n)  y = Add(x, p)",
    "last": "y = Gather<axis=1>(x, im1)",
    "reversed": "y = Slice(x, vm1, least, v1, vm1)",
    "padded": """
        n = Shape<start=1, end=2>(x)  odd = Mod(n, v2)  pads = Concat<axis=0>(v1, odd, v1, v1)
        both = Concat<axis=0>(v0, v1)  y = Pad(x, pads, , both)""",
    "halved": """
        n = Shape<start=1, end=2>(x)  f = Cast<to=1>(n)  h = Div(f, two)  c = Ceil(h)
        m = Cast<to=7>(c)  y = Slice(x, v0, m, v1)""",
    "scaled": """
        n = Size(x)  f = Cast<to=1>(n)  r = Sqrt(f)  y = Div(x, r)""",
}


def shaped(body):
    numbers = {f"{kind}{str(n).replace('-', 'm')}": np.array(n).reshape(shape)
               for n in (-1, 0, 1, 2) for kind, shape in (("i", ()), ("v", 1))}  # fmt: skip
    given = {"w": normal(8), "table": normal(16, 8), "two": np.float32(2), "least": [-(2**63)]}
    used = {name: x for name, x in (numbers | given).items() if name in body}
    return model(f"(float[b, n, 8] x) => (y) {{ {body} }}", **used)


@pytest.mark.parametrize("name", SHAPED)
def test_shape_arithmetic_gives_one_program_for_all_sizes(name):
    proto = shaped(SHAPED[name])
    fast = eggfuse.optimize(proto, normal(2, 6, 8))
    for x in (normal(1, 1, 8), normal(3, 5, 8), normal(2, 16, 8)):
        assert_matches(fast(x), proto, x)
    assert len(fast._programs) == 1


def test_shape_arithmetic_leaves_nothing_to_compute():
    assert operators(shaped(SHAPED["heads"])) == {"input", "reshape", "permute"}


@pytest.mark.parametrize(
    "body",
    [
        "y = Slice(x, v0, v2, v1)",  # which is all of a short axis
        "y = Squeeze(x)",
        "y = Slice(x, v1, vm1, v1)",  # which may be empty
        """n = Shape<start=1, end=2>(x)  f = Cast<to=1>(n)  r = Sqrt(f)  m = Cast<to=7>(r)
           y = Slice(x, v0, m, v1)""",
        """n = Shape<start=1, end=2>(x)  c = Greater(n, v2)
           y = If(c) <then_branch = a () => (r) { r = Neg(x) },
                      else_branch = b () => (r) { r = Concat<axis=1>(x, x) }>""",
    ],
)
def test_sizes_that_change_the_graph_get_a_program_of_their_own(body):
    proto = shaped(body)
    fast = eggfuse.optimize(proto, normal(2, 5, 8))
    for x in (normal(2, 5, 8), normal(2, 1, 8), normal(3, 5, 8)):
        assert_matches(fast(x), proto, x)
    assert len(fast._programs) == 2


def test_sizes_with_different_names_may_be_equal_or_broadcast():
    proto = model("(float[a, 3] x, float[b, 3] z) => (y) { y = Add(x, z) }")
    fast = eggfuse.optimize(proto, (normal(2, 3), normal(2, 3)))
    for pair in ((normal(5, 3), normal(5, 3, seed=1)), (normal(4, 3), normal(1, 3))):
        assert_matches(fast(*pair), proto, *pair)
    with pytest.raises(eggfuse.InputError, match=r"Add at node 'y' is invalid"):
        fast(normal(2, 3), normal(3, 3))


WHILE = """(float[2, 4] x, int64 most) => (y) {
    y = Loop(most, yes, x) <body = body (int64 i, bool go, float[2, 4] h) => (bool more, next) {
        p = MatMul(h, w)  f = Cast<to=1>(i)  next = Add(p, f)
        size = ReduceL1<keepdims=0>(next)  more = Less(size, limit)
    }>
}"""


def test_a_loop_that_ends_on_data_is_one_program():
    proto = model(WHILE, w=normal(4, 4), limit=np.float32(100), yes=True)
    fast = eggfuse.optimize(proto)
    for x, most in ((normal(2, 4), 0), (normal(2, 4), 2), (normal(2, 4, seed=1) / 99, 50)):
        assert_matches(fast(x, np.array(most)), proto, x, np.array(most))
    assert len(fast._programs) == 1


def test_a_loop_over_a_symbolic_length_gathers_rows():
    proto = model(
        """(float[n, 4] x) => (last, rows) {
        s = Shape(x)  n = Gather(s, zero)
        last, rows = Loop(n, yes, start) <body = body (int64 i, bool go, float[4] h) => (on, g, r) {
            row = Gather(x, i)  g = Add(h, row)  r = Relu(g)  on = Identity(go)
        }>}""",
        zero=0,
        yes=True,
        start=normal(4),
    )
    fast = eggfuse.optimize(proto)
    for x in (normal(1, 4), normal(7, 4)):
        assert_matches(fast(x), proto, x)
    assert len(fast._programs) == 1


def test_a_loop_whose_shapes_grow_is_unrolled():
    proto = model(
        """(float[2] x) => (y) {
        y = Loop(three, yes, x) <body = body (int64 i, bool go, float[k] h) => (on, g) {
            g = Concat<axis=0>(h, h)  on = Identity(go)
        }>}""",
        three=3,
        yes=True,
    )
    assert_matches(interpreted(proto, [normal(2)]), proto, normal(2))


def test_only_the_branch_taken_can_raise():
    proto = model(
        """(float[3, 3] x, int64[2, 2] at) => (y) {
        top = ReduceMax<keepdims=0>(at)  fits = Less(top, three)
        y = If(fits) <then_branch = a () => (r) { g = Gather(x, at)  r = MatMul(g, x) },
                      else_branch = b () => (r) { r = Identity(other) }>}""",
        three=3,
        other=normal(2, 2, 3),
    )
    assert control.branch.name in operators(proto)
    fast, x = eggfuse.optimize(proto), normal(3, 3)
    for at in (np.array([[0, 1], [-1, 2]]), np.array([[0, 1], [9, 2]])):
        assert_matches(fast(x, at), proto, x, at)
    with pytest.raises(IndexError, match="Gather at node 'g'"):
        fast(x, np.array([[0, 1], [-9, 2]]))


def test_a_flag_that_changes_shapes_is_compiled_in_and_sizes_stay_symbolic():
    proto = model(
        """(float[past, 2] cache, float[n, 2] x, bool[1] cached) => (y) {
        y = If(cached) <then_branch = a () => (r) { r = Concat<axis=0>(cache, x) },
                        else_branch = b () => (r) { r = Neg(x) }>}"""
    )
    fast = eggfuse.optimize(proto)
    for past, n, cached in ((1, 4, False), (4, 1, True), (5, 1, True), (1, 7, False)):
        inputs = normal(past, 2), normal(n, 2), np.array([cached])
        assert_matches(fast(*inputs), proto, *inputs)
    assert len(fast._programs) == 2


def test_functions_take_attributes_and_may_lack_inputs():
    functions = """
        <domain: "local", opset_import: ["": 21]>
        Inner<slope: float = 0.5>(v, top) => (r) { l = LeakyRelu<alpha: float = @slope>(v)
                                                  r = Clip(l, , top) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Outer<s>(v, top) => (r) { r = local.Inner<slope: float = @s>(v, top) }"""
    text = "(float[9] x) => (y, z) { y = local.Outer<s = 0.1>(x, top)  z = local.Inner(x) }"
    x, top = normal(9), np.float32(0.3)
    y, z = interpreted(model(text, functions=functions, top=top), [x])
    np.testing.assert_allclose(y, np.minimum(np.where(x > 0, x, 0.1 * x), top), rtol=1e-6)
    np.testing.assert_allclose(z, np.where(x > 0, x, 0.5 * x))


def test_a_function_that_calls_itself_is_an_error():
    functions = '<domain: "local", opset_import: ["local": 1]> F(v) => (r) { r = local.F(v) }'
    with pytest.raises(eggfuse.CaptureError, match="recur"):
        imported(model("(float[2] x) => (y) { y = local.F(x) }", functions=functions))


IMAGE = normal(2, 4, 7, 6)
NODES = [
    (11, "y = Softmax<axis=1>(x)", {}),
    (11, "y = ReduceMean<axes=[1, -1]>(x)", {}),
    (11, "y, z = Split<axis=1, split=[1, 3]>(x)", {}),
    (11, "u = Unsqueeze<axes=[0, -1]>(x)  y = Squeeze<axes=[0]>(u)", {}),
    (9, "s = Slice<starts=[1], ends=[-1], axes=[2]>(x)  y = Clip<min=0.0>(s)", {}),
    (9, 'y = Upsample<mode="linear">(x, s)', {"s": np.float32([1, 1, 2, 1.5])}),
    (10, "y = Pad<pads=[0, 0, 1, 2, 0, 0, 0, -1], value=3.0>(x)", {}),
    (
        19,
        "y = AveragePool<kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1, count_include_pad=1>(x)",
        {},
    ),
    (
        19,
        "y, z = MaxPool<kernel_shape=[3, 2], pads=[1, 0, 2, 1], strides=[2, 2],"
        " storage_order=1>(x)",
        {},
    ),
    (
        19,
        'y = Conv<auto_pad="SAME_LOWER", strides=[2, 3], group=2>(x, w)',
        {"w": normal(6, 2, 2, 4)},
    ),
    (
        19,
        "y = ConvTranspose<strides=[2, 3], pads=[1, 0, 0, 2],"
        " output_padding=[1, 1], group=2>(x, w)",
        {"w": normal(4, 3, 3, 2)},
    ),
    (19, 'y = Resize<mode="linear">(x, , s)', {"s": np.float32([1, 1, 0.7, 2.5])}),
    (19, 'y = Resize<mode="nearest">(x, , s)', {"s": np.float32([1, 1, 3, 2])}),
    (19, 'y = Einsum<equation="b...h,hk,k->k...">(x, w, v)', {"w": normal(6, 3), "v": normal(3)}),
    (19, "y = Gather<axis=2>(x, at)", {"at": [[0, -1], [3, 3]]}),
    (
        21,
        "q = QuantizeLinear(x, s, k)  y = DequantizeLinear(q, s, k)",
        {"s": np.float32([0.1, 0.2, 0.01, 1]), "k": np.int8([0, 3, -9, 1])},
    ),
]


@pytest.mark.parametrize(("opset", "body", "given"), NODES)
def test_settings_that_the_node_tests_lack(opset, body, given):
    outputs = "y, z" if "z =" in body else "y"
    proto = model(f"(float[b, 4, h, w] x) => ({outputs}) {{ {body} }}", opset, **given)
    assert_matches(interpreted(proto, [IMAGE]), proto, IMAGE)


@pytest.mark.parametrize(
    ("kind", "gates", "settings"),
    [
        ("LSTM", 4, "clip=0.7, input_forget=1"),
        ("GRU", 3, "linear_before_reset=1"),
        ("RNN", 1, 'activations=["LeakyRelu", "Softsign"], activation_alpha=[0.2]'),
    ],
)
def test_recurrent_layers_stop_at_each_rows_length(kind, gates, settings):
    proto = model(
        f"""(float[t, 3, 4] x, int32[3] lengths) => (y, h) {{
        y, h = {kind}<direction="bidirectional", hidden_size=5, {settings}>(x, w, r, b, lengths)
        }}""",
        w=normal(2, gates * 5, 4),
        r=normal(2, gates * 5, 5) / 2,
        b=normal(2, gates * 10),
    )
    inputs = normal(6, 3, 4), np.int32([6, 1, 4])
    assert_matches(interpreted(proto, inputs), proto, *inputs)


def test_attention_as_pytorch_exports_it_is_fused():
    proto = model(
        """(float[1, 2, 32, 16] q, float[1, 2, 32, 16] k, float[1, 1, 32, 32] mask) => (y) {
        flat = Reshape(k, batched)  t = Transpose<perm=[0, 2, 1]>(flat)  kt = Reshape(t, heads)
        a = Mul(q, root)  b = Mul(kt, root)  s = MatMul(a, b)  m = Add(s, mask)  p = Softmax(m)
        empty = IsNaN(p)  w = Where(empty, zero, p)  y = MatMul(w, k) }""",
        batched=[-1, 32, 16],
        heads=[1, 2, 16, 32],
        root=np.float32(0.5),
        zero=np.float32(0),
    )
    mask = np.triu(np.full((1, 1, 32, 32), -np.inf, np.float32))  # the first row is all masked
    fast, inputs = (
        eggfuse.optimize(proto),
        (normal(1, 2, 32, 16), normal(1, 2, 32, 16, seed=1), mask),
    )
    assert_matches(fast(*inputs), proto, *inputs)
    fused = [name for kernel in fast.report.kernels for name in kernel.operators]
    assert "attention" in fused and not {"softmax", "matmul"} & set(fused)
