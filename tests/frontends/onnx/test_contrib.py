"""ONNX Runtime's own operators against it, one by one and as its tools write them."""

import numpy as np
import onnx
import pytest
from onnx import helper

import eggfuse
from benchmarks.onnx_nodes import interpreted
from eggfuse.frontends.onnx.table import CONTRIB
from support.onnx_models import assert_matches, expected, model, normal


class Fed:
    """An operand that each call gives. A str in `names` makes that extent symbolic."""

    def __init__(self, array, *names):
        self.array, self.shape = np.asarray(array), [*names, *np.shape(array)[len(names) :]]


def node(name, *operands, outputs="y", version=21, **attributes):
    """The model and its inputs. Other operands than Fed ones are stored in it."""
    names = ["" if x is None else f"x{at}" for at, x in enumerate(operands)]
    named = [(at, x) for at, x in zip(names, operands, strict=True) if at]
    fed = [(at, x) for at, x in named if isinstance(x, Fed)]
    results = outputs.split(",")
    domain = "com.microsoft" if ("com.microsoft", name) in CONTRIB else ""
    stored = {at: x for at, x in named if not isinstance(x, Fed)}
    proto = model("(float unused) => (y) { y = Neg(unused) }", version, **stored)
    graph = proto.graph
    del graph.input[:], graph.output[:], graph.node[:]
    graph.node.append(helper.make_node(name, names, results, domain=domain, **attributes))
    for at, x in fed:
        code = helper.np_dtype_to_tensor_dtype(x.array.dtype)
        graph.input.append(helper.make_tensor_value_info(at, code, x.shape))
    graph.output.extend(onnx.ValueInfoProto(name=each) for each in results if each)
    return proto, [x.array for _, x in fed]


def whole(dtype, *shape, seed=0, limit=None):
    low, high = limit or (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, dtype, True)


def weights(*shape, dtype=np.int8):
    """Of seven bits, since ONNX Runtime's sums of pairs saturate on CPUs without VNNI."""
    return whole(dtype, *shape, limit=(-63, 63) if dtype is np.int8 else None)


def positive(*shape):
    return np.abs(normal(*shape)) / 50 + np.float32(0.01)


f32, i32, u8, i8 = np.float32, np.int32, np.uint8, np.int8
X, SKIP = Fed(normal(2, 5, 16), "b", "n"), Fed(normal(2, 5, 16, seed=1), "b", "n")
V, W, U = (normal(16, seed=seed) for seed in range(3))
IMAGE, FILTERS = Fed(normal(2, 4, 6, 5), "b"), normal(6, 2, 3, 3)
IDS, ONES = Fed(whole(i32, 2, 5, limit=(0, 6)), "b", "n"), i32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
QKV, PAST = (normal(16, 48) / 4, normal(48)), normal(2, 2, 2, 3, 8)
ANGLES = np.cos(normal(12, 4)), np.sin(normal(12, 4))
BYTES, SIGNED = Fed(whole(u8, 2, 5, 16), "b", "n"), Fed(whole(i8, 2, 5, 16), "b", "n")
PIXELS, AFFINE, OUT = Fed(whole(u8, 2, 4, 6, 5), "b"), (f32(0.0313), u8(120)), (f32(0.0571), u8(99))


def cases():
    yield node("Gelu", X)
    yield node("BiasGelu", X, V)
    yield node("FastGelu", X)
    yield node("FastGelu", X, V)
    yield node("QuickGelu", X)
    yield node("QuickGelu", X, alpha=1.0)
    yield node("TransposeMatMul", X, SKIP, transB=1, alpha=0.5)
    yield node("FusedMatMul", X, SKIP, transA=1)
    yield node("FusedMatMul", Fed(V), normal(16, 3), transA=1)
    yield node(
        "FusedMatMul", Fed(normal(4, 2, 3, 5)), normal(5, 2, 3, 6), transBatchA=1, transBatchB=1
    )
    yield node(
        "FusedMatMul", Fed(normal(5, 2, 4)), normal(2, 6, 5), transBatchA=1, transA=1, transB=1
    )
    for name, given in {
        "Relu": {}, "Tanh": {}, "Softplus": {}, "LeakyRelu": {"alpha": 0.3}, "Elu": {"alpha": 2.0},
        "HardSigmoid": {"alpha": 0.3, "beta": 0.4}, "Selu": {"alpha": 1.5, "gamma": 1.2},
    }.items():  # fmt: skip
        named = {f"activation_{key}": x for key, x in given.items()}
        a, b = Fed(normal(3, 8)), normal(16, 8)
        yield node("FusedGemm", a, b, V, transB=1, beta=0.5, activation=name, **named)
    for name, given in ("Sigmoid", [0.0]), ("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.4]):
        named = {"activation": name, "activation_params": given}
        yield node("FusedConv", IMAGE, FILTERS, normal(6), group=2, strides=[2, 1], **named)
    added = Fed(normal(2, 6, 6, 5), "b")
    yield node("FusedConv", IMAGE, FILTERS, None, added, group=2, pads=[1] * 4, activation="Relu")
    yield node("NhwcMaxPool", PIXELS, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
    for name in ("Affine", "ScaledTanh", "ParametricSoftplus"):
        yield node(name, X, alpha=0.5, beta=2.0, version=8)
    yield node("ThresholdedRelu", X, alpha=0.5, version=9)
    yield node("Scale", X, scale=3.0, version=8)
    yield node("ImageScaler", IMAGE, scale=2.0, bias=[1.0, 2.0, 3.0, 4.0], version=8)
    yield node("Crop", IMAGE, border=[1, 2, 0, 1], version=8)
    yield node("Crop", IMAGE, border=[1, 2, 0, 0], scale=[2, 3], version=8)
    yield node("DynamicSlice", X, [1], [-2], [2], version=9)
    for across, scaled in (0, 1), (1, 1), (0, 0):
        named = {"across_channels": across, "normalize_variance": scaled}
        yield node("MeanVarianceNormalization", IMAGE, version=8, **named)

    yield node("LayerNormalization", X, V, W, outputs="y,m,s", epsilon=0.1, version=12)
    yield node("SimplifiedLayerNormalization", X, V, outputs="y,s", stash_type=1)
    yield node("SimplifiedLayerNormalization", IMAGE, normal(6, 5), axis=2)
    yield node("SkipLayerNormalization", X, SKIP, V)
    yield node("SkipLayerNormalization", X, SKIP, V, W, U, outputs="y,m,s,t", epsilon=0.1)
    yield node("SkipLayerNormalization", X, normal(5, 16), V, None, U)
    yield node("SkipSimplifiedLayerNormalization", X, SKIP, V, U, outputs="y,m,s,t")
    words, places, kinds = normal(7, 16), normal(9, 16), normal(2, 16)
    yield node("EmbedLayerNormalization", IDS, None, words, places, None, V, W, outputs="y,m")
    given = IDS, Fed(ONES), words, places, kinds, V, W, Fed(ONES), i32([[4, 3, 2, 1, 8]])
    yield node("EmbedLayerNormalization", *given, outputs="y,m,t", mask_index_type=1)

    square = whole(i32, 2, 5, 5, limit=(0, 1)) | np.eye(5, dtype=i32)
    for mask in None, i32([3, 5]), i32([4, 5, 1, 2]), ONES, square, i32([[0], [1]]):
        yield node("Attention", X, *QKV, mask if mask is None else Fed(mask), num_heads=2)
    named = {"num_heads": 2, "unidirectional": 1}
    yield node("Attention", X, *QKV, Fed(ONES[:, ::-1]), mask_filter_value=-2.0, scale=0.1, **named)
    yield node("Attention", X, *QKV, Fed(i32([8, 6])), Fed(PAST), outputs="y,p", **named)
    yield node("Attention", X, *QKV, None, None, Fed(normal(1, 2, 5, 5)), num_heads=2)
    yield node("Attention", X, *QKV, num_heads=2, qkv_hidden_sizes=[12, 12, 24])
    keys, values = Fed(normal(2, 7, 16), "b", "m"), Fed(normal(2, 7, 8), "b", "m")
    yield node("MultiHeadAttention", X, keys, values, normal(40), Fed(i32([7, 2])), num_heads=2)
    yield node("MultiHeadAttention", X, SKIP, X, None, Fed(ONES), Fed(normal(2, 1, 5, 5)), **named)
    past = Fed(PAST[0], "b", 2, "p"), Fed(PAST[1], "b", 2, "p")
    yield node("MultiHeadAttention", X, *past, normal(48), num_heads=2, scale=0.2)
    yield node(
        "MultiHeadAttention", X, SKIP, X, QKV[1], None, None, *past, outputs="y,k,v", **named
    )
    everywhere = Fed(whole(np.int64, 2, 5, limit=(0, 11)), "b", "n")
    yield node("RotaryEmbedding", X, everywhere, *ANGLES)
    yield node("RotaryEmbedding", X, Fed([3]), *ANGLES, interleaved=1)
    yield node("RotaryEmbedding", X, everywhere, *ANGLES, num_heads=1, rotary_embedding_dim=8)
    yield node("RotaryEmbedding", Fed(normal(2, 3, 5, 8), "b"), everywhere, *ANGLES)
    yield from grouped()

    for bits, depth, zeros in (
        (4, 64, 0),
        (4, 40, 1),
        (8, 64, 0),
        (8, 48, 1),
        (2, 64, 1),
        (4, 32, 2),
    ):
        blocks = -(-depth // 16)
        zero = [None, whole(u8, 6 * -(-blocks * bits // 8)), normal(6, blocks)][zeros]
        given = whole(u8, 6, blocks, 2 * bits), positive(6 * blocks), zero, None, normal(6)
        named = {"K": depth, "N": 6, "bits": bits, "block_size": 16, "accuracy_level": 1}
        yield node("MatMulNBits", Fed(normal(2, 3, depth), "b"), *given, **named)
    given = whole(u8, 6, 2, 8), positive(6, 2), None, whole(i32, 32, limit=(0, 1))
    yield node("MatMulNBits", Fed(normal(3, 32)), *given, K=32, N=6, block_size=16)
    for kind in 0, 1:
        named = {"K": 16, "N": 5, "block_size": 32, "quant_type": kind}
        yield node("MatMulBnb4", X, whole(u8, 40), positive(3), **named)
    at = Fed([[0, -1], [3, 2]], "b")
    for bits, zero in (4, None), (4, whole(u8, 5, 2)), (8, whole(u8, 5, 3)), (2, None):
        given = whole(u8, 5, 6 * bits), at, positive(5, 3), zero
        yield node("GatherBlockQuantized", *given, bits=bits, block_size=16)
    int4 = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
    table, zero = (whole(i8, *shape, limit=(-8, 7)).astype(int4) for shape in ((4, 40), (4, 3)))
    for axis in 0, 1:
        given = table, at, positive(4, 3), zero
        yield node("GatherBlockQuantized", *given, block_size=16, gather_axis=axis)

    yield node("QuantizeLinear", X, f32(0.001), np.uint16(999))
    yield node("QuantizeLinear", X, positive(16), whole(i8, 16), axis=2)
    yield node("DequantizeLinear", Fed(whole(np.int16, 3, 4)), positive(4), whole(np.int16, 4))
    yield node("MatMulInteger16", Fed(whole(np.int16, 3, 4) // 9), whole(np.int16, 4, 2) // 9)
    yield node("DynamicQuantizeMatMul", X, weights(16, 6), f32(0.01))
    given = weights(16, 6, dtype=u8), positive(6), whole(u8, 6), normal(6)
    yield node("DynamicQuantizeMatMul", X, *given)
    yield node("MatMulIntegerToFloat", BYTES, weights(16, 6), Fed(f32(0.1)), positive(6))
    given = weights(16, 6), f32(0.1), f32(0.01), Fed(u8(100)), i8(3), normal(6)
    yield node("MatMulIntegerToFloat", BYTES, *given)
    for shape in (2,), (2, 12):
        affine = positive(*shape), np.zeros(shape, i8)
        given = weights(2, 4, 12), weights(2, 3, 12), normal(2, 24), None, normal(2, 1, 3), None
        named = {"direction": "bidirectional", "hidden_size": 3, "outputs": "y,h,c"}
        x = Fed(normal(5, 1, 4), "t")
        yield node("DynamicQuantizeLSTM", x, *given, normal(2, 9), *affine, *affine, **named)
    given = BYTES, weights(16, 48), QKV[1], f32(0.01), positive(48), Fed(i32([8, 6])), u8(128)
    yield node("QAttention", *given, None, Fed(PAST), num_heads=2, unidirectional=1, outputs="y,p")
    stored = [whole(u8, *shape, 16) for shape in ((7,), (9,), (2,), (), ())]
    given = IDS, Fed(ONES), *stored, Fed(ONES), *[f32(0.02)] * 5, *[u8(100)] * 5
    yield node("QEmbedLayerNormalization", *given, outputs="y,m")
    given = Fed(whole(u8, 3, 16)), *AFFINE, weights(6, 16), positive(6), np.zeros(6, i8)
    yield node("QGemm", *given, transB=1, alpha=0.5)
    yield node("QGemm", *given, whole(i32, 6, limit=(-999, 999)), f32(0.2), u8(99), transB=1)
    given = *AFFINE, weights(3, 5, 2, 2), positive(3), i8(0), f32(0.2), u8(99), i32([9, -99, 0])
    yield node("QLinearConv", PIXELS, *given, channels_last=1, pads=[1, 0, 0, 1])
    for name in ("QLinearAdd", "QLinearMul"):
        yield node(name, BYTES, *AFFINE, whole(u8, 16), f32(0.0217), u8(0), *OUT)
    yield node("QLinearSigmoid", SIGNED, f32(0.03), i8(3), f32(1 / 256), i8(-128))
    yield node("QLinearLeakyRelu", BYTES, *AFFINE, *OUT, alpha=0.2)
    for opset in 12, 13:
        yield node("QLinearSoftmax", BYTES, *AFFINE, f32(1 / 256), u8(0), axis=1, opset=opset)
    for last in 0, 1:
        yield node(
            "QLinearGlobalAveragePool", PIXELS, *AFFINE, f32(0.01), u8(9), channels_last=last
        )
        named = {"kernel_shape": [3, 2], "pads": [1] * 4, "count_include_pad": last}
        yield node("QLinearAveragePool", PIXELS, *AFFINE, *OUT, channels_last=last, **named)
    yield node("QLinearConcat", *OUT, BYTES, *AFFINE, BYTES, *OUT, axis=-1)
    yield node("QLinearWhere", Fed(normal(16) > 0), BYTES, *AFFINE, whole(u8, 16), *OUT, *OUT)


def grouped():
    """A prompt, later tokens at unequal lengths, and a cache with room to spare."""

    def step(batch, count, room, lasts, *rest, packed=False, **named):
        parts = [
            Fed(normal(batch, count, n, seed=at), "b", "n") for at, n in enumerate((64, 32, 32))
        ]
        parts = [Fed(normal(batch, count, 128), "b", "n"), None, None] if packed else parts
        past = [Fed(normal(batch, 2, room, 16, seed=at), "b", 2, "p") for at in range(2)]
        given = *parts, *past, Fed(i32(lasts), "b"), i32(max(lasts) + 1), *rest
        named |= {"num_heads": 4, "kv_num_heads": 2, "outputs": "y,k,v"}
        return node("GroupQueryAttention", *given, **named)

    angles = np.cos(normal(12, 8)), np.sin(normal(12, 8))
    yield step(2, 5, 0, [4, 4])
    yield step(2, 5, 0, [4, 4], *angles, packed=True, do_rotary=1, local_window_size=2)
    yield step(2, 1, 4, [4, 2], *angles, do_rotary=1, rotary_interleaved=1, scale=0.1)
    yield step(1, 3, 4, [6], *angles, Fed([[7, 2, 9]]), Fed(normal(1, 4, 3, 7)), do_rotary=1)
    yield step(1, 1, 9, [3], softcap=0.5, smooth_softmax=1)
    yield step(1, 3, 2, [4], None, None, None, None, normal(4), local_window_size=3)
    yield step(1, 3, 2, [4], causal=0)


CASES = list(cases())


def name_of(case):
    return case[0].graph.node[0].op_type


def assert_close(results, proto, inputs):
    """A value that lies midway between two steps may be rounded to either."""
    for got, want in zip(results, expected(proto, *inputs), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if want.dtype.itemsize == 1:
            gaps = np.abs(got.astype(int) - want)
            assert gaps.max() <= 1 and gaps.mean() < 0.05
        else:
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_each_operator_matches(case):
    assert_close(interpreted(*case), *case)


@pytest.mark.parametrize("case", CASES[4::12], ids=name_of)
def test_a_sample_compiles(case):
    results = eggfuse.optimize(*case)(*case[1])
    assert_close(results if isinstance(results, tuple) else [results], *case)


NHWC = Fed(normal(2, 3, 3, 16), "b")
NORMED = """t = Transpose<perm=[0, 3, 1, 2]>(s)  n = GroupNormalization<num_groups=4>(t, x1, x2)
            a = Transpose<perm=[0, 2, 3, 1]>(n)  g = Sigmoid(a)  y = Mul(a, g)"""
# ONNX Runtime runs these only on a GPU, so each is compared with what it fuses.
SPELLED = [
    (node("BiasAdd", X, V, SKIP), "y = Sum(x0, x1, x2)"),
    (
        node("BiasSplitGelu", X, V),
        "s = Add(x0, x1)  a, b = Split<axis=2, num_outputs=2>(s)  g = Gelu(b)  y = Mul(a, g)",
    ),
    (
        node("GemmFastGelu", X, normal(16, 16), V),
        'p = MatMul(x0, x1)  s = Add(p, x2)  y = Gelu<approximate="tanh">(s)',
    ),
    (node("GroupNorm", NHWC, V, W, groups=4, activation=1), f"s = Identity(x0)  {NORMED}"),
    (
        node("SkipGroupNorm", NHWC, V, W, normal(2, 1, 1, 16), U, groups=4, activation=1),
        f"s = Sum(x0, x3, x4)  {NORMED}",
    ),
    (
        node("NhwcConv", NHWC, normal(5, 2, 3, 16), pads=[1] * 4),
        """t = Transpose<perm=[0, 3, 1, 2]>(x0)  w = Transpose<perm=[0, 3, 1, 2]>(x1)
           c = Conv<pads=[1, 1, 1, 1]>(t, w)  y = Transpose<perm=[0, 2, 3, 1]>(c)""",
    ),
]


@pytest.mark.parametrize(("case", "body"), SPELLED, ids=[name_of(x) for x, _ in SPELLED])
def test_the_rest_match_their_plain_spellings(case, body):
    plain = onnx.ModelProto.FromString(case[0].SerializeToString())
    del plain.graph.node[:]
    plain.graph.node.extend(model(f"(float x) => (y) {{ {body} }}").graph.node)
    assert_matches(interpreted(*case), plain, *case[1])


def test_none_is_left_untested():
    assert {name for _, name in CONTRIB} == set(
        map(name_of, [*CASES, *(case for case, _ in SPELLED)])
    )


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        (
            node("Attention", X, *QKV, num_heads=2, do_rotary=1),
            eggfuse.UnsupportedError,
            "do_rotary=1",
        ),
        (node("Gelu", X, sharp=1), eggfuse.UnsupportedError, "attribute sharp"),
        (node("FastGelu", X, V, V), eggfuse.UnsupportedError, "input 2"),
        (
            node("MultiHeadAttention", X, X, X, num_heads=2, outputs="y,k,v,s"),
            eggfuse.UnsupportedError,
            "output 3",
        ),
        (
            node("FusedGemm", Fed(V), normal(16, 2), activation="Odd"),
            eggfuse.UnsupportedError,
            "'odd'",
        ),
        (node("Attention", X, *QKV), eggfuse.CaptureError, "needs the attribute num_heads"),
        (node("Attention", X, *QKV, num_heads="2"), eggfuse.CaptureError, "wrong type"),
        (node("SkipLayerNormalization", X, None, V), eggfuse.CaptureError, "needs the input skip"),
    ],
)
def test_nothing_is_ignored(case, error, message):
    with pytest.raises(error, match=message):
        eggfuse.optimize(*case)


def test_one_program_decodes_at_every_length():
    def step(room):
        parts = [Fed(normal(1, 1, n, seed=room)) for n in (32, 16, 16)]
        past = [Fed(normal(1, 1, room, 16, seed=at), 1, 1, "past") for at in range(2)]
        given = *parts, *past, Fed(i32([room])), Fed(i32(room + 1))
        return node("GroupQueryAttention", *given, num_heads=2, kv_num_heads=1, outputs="y,k,v")

    fast = eggfuse.optimize(*step(3))
    for proto, inputs in map(step, (1, 3, 200)):
        assert_matches(fast(*inputs), proto, *inputs)
    assert len(fast._programs) == 1
