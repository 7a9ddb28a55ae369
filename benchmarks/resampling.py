"""Compares every resampling operator with PyTorch or ONNX Runtime, over random sizes and scales.

Each case is compiled for fixed sizes or for dynamic ones, and called on images and coordinates that
are finite, and on ones with infinities and NaN in them.
"""

import argparse
import functools
import logging
import math
import operator
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper
from torch.export import Dim

import eggfuse

SCALES = (0.25, 0.3, 1 / 3, 0.5, 0.6, 0.7, 0.75, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 1.7, 2, 2.1, 2.5, 3)
SPECIAL = (math.inf, -math.inf, math.nan)
PADDINGS = ("zeros", "border", "reflection")
TRANSFORMATIONS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"),
    *("asymmetric", "tf_crop_and_resize"),
)
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
_LARGEST = {1: 300, 2: 110, 3: 14}  # extent, by rank
_LARGE = 1e24


@dataclass(frozen=True)
class Case:
    title: str
    model: object  # a function, or an ONNX model
    # The arguments, from an image's extents, and a function that puts special values into a tensor.
    arguments: Callable
    rank: int
    least: int = 1  # extent
    is_exact: bool = False  # whether elements are only moved
    crops: bool = False
    special: tuple = SPECIAL


def _image(extents, channels=2):
    return torch.randn(2, channels, *extents)


def _only_an_image(channels=2, dtype=torch.float32):
    return lambda extents, spoil: (spoil(_image(extents, channels)).to(dtype),)


def _image_and_grid(rank):
    def arguments(extents, spoil):
        # Half of the places lie on a pixel or between two, where rounding decides.
        anywhere = torch.randn(2, *[5] * rank, rank) * 1.5
        spans = torch.tensor(extents[::-1]) - torch.randint(2, anywhere.shape)
        even = (anywhere * spans).round() / spans.clamp(min=1)
        grid = anywhere.where(torch.rand(anywhere.shape) < 0.5, even)
        return spoil(_image(extents)), spoil(grid)

    return arguments


def _extent(random, rank, least=1):
    return random.randint(least, max(random.choice((4, 12, _LARGEST[rank])), least + 3))


# PyTorch


def interpolate(random):
    rank = random.choice((1, 2, 2, 3))
    linear = ("linear", "bilinear", "trilinear")[rank - 1]
    mode = random.choice(("nearest", "nearest-exact", "area", linear, *["bicubic"] * (rank == 2)))
    options, least = {"mode": mode}, 1
    if mode in (linear, "bicubic"):
        options["align_corners"] = random.random() < 0.5
        options["antialias"] = rank == 2 and random.random() < 0.4
    if random.random() < 0.4:
        options["size"] = [_extent(random, rank) for _ in range(rank)]
    else:
        options["scale_factor"] = [float(random.choice(SCALES)) for _ in range(rank)]
        options["recompute_scale_factor"] = random.random() < 0.25
        least = math.ceil(1 / min(options["scale_factor"]))
    channels, dtype = random.choice((1, 2, 5)), random.choice((*[torch.float32] * 3, torch.float64))
    return Case(
        f"interpolate {options}, {channels} channels of {dtype}",
        lambda x: F.interpolate(x, **options),
        _only_an_image(channels, dtype),
        rank,
        least,
        is_exact=mode.startswith("nearest"),
    )


def adaptive_pool(random):
    rank, kind = random.randint(1, 3), random.choice(("avg", "max"))
    name, size = f"adaptive_{kind}_pool{rank}d", [_extent(random, 3) for _ in range(rank)]
    options = {"return_indices": True} if kind == "max" else {}
    pool = getattr(F, name)
    return Case(f"{name} to {size}", lambda x: pool(x, size, **options), _only_an_image(), rank)


def grid_sample(random):
    rank = random.choice((2, 2, 3))
    mode = random.choice(("nearest", "bilinear", *["bicubic"] * (rank == 2)))
    options = mode, random.choice(PADDINGS), random.random() < 0.5
    return Case(
        f"grid_sample {options}",
        lambda x, grid: F.grid_sample(x, grid, *options),
        _image_and_grid(rank),
        rank,
        is_exact=mode == "nearest",
    )


def affine_grid(random):
    rank, corners = random.randint(2, 3), random.random() < 0.5
    return Case(
        f"affine_grid, align_corners={corners}",
        lambda x, theta: F.affine_grid(theta, x.shape, corners),
        lambda extents, spoil: (_image(extents), spoil(torch.randn(2, rank, rank + 1))),
        rank,
        special=(math.nan,),  # an infinity would meet the centre, which is zero only by rounding
    )


# ONNX


def _onnx(name, opset, rank, inputs, attributes, **constants):
    """`inputs` names the operands in order. Those that are not constants have their shapes."""
    given = [
        helper.make_tensor_value_info(operand, TensorProto.FLOAT, shape)
        for operand, shape in (_x(rank) | inputs).items()
        if shape
    ]
    graph = helper.make_graph(
        [helper.make_node(name, list(inputs), ["y"], **attributes)],
        name,
        given,
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value, operand) for operand, value in constants.items()],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    values = {operand: value.tolist() for operand, value in constants.items()}
    return f"{name}-{opset} {attributes} {values}", model


def _x(rank):
    return {"x": [2, 2, *"dhw"[-rank:]]}


def resize(random):
    mode = random.choice(("nearest", "nearest", "linear", "cubic"))
    rank = {"nearest": random.randint(1, 3), "linear": random.randint(2, 3), "cubic": 2}[mode]
    opset = random.choice((11, 13, 18, 19, 19))
    known = [each for each in TRANSFORMATIONS if opset == 19 or each != "half_pixel_symmetric"]
    placing = random.choice(known + ["tf_half_pixel_for_nn"] * (opset == 11))
    attributes, least = {"mode": mode, "coordinate_transformation_mode": placing}, 1
    constants = {"roi": np.float32([]), "scales": np.float32([])}
    if mode == "nearest":
        attributes["nearest_mode"] = random.choice(ROUNDINGS)
    elif opset >= 18 and random.random() < 0.4:
        attributes["antialias"] = 1
    if mode == "cubic":
        attributes["cubic_coeff_a"] = random.choice((-0.5, -0.75))
        attributes["exclude_outside"] = random.randrange(2)
    if placing == "tf_crop_and_resize":
        starts = [random.choice((0, -0.2, 0.1, 0.25)) for _ in range(rank)]
        ends = [random.choice((1, 0.6, 0.75, 1.3)) for _ in range(rank)]
        constants["roi"] = np.float32([0, 0, *starts, 1, 1, *ends])
        attributes["extrapolation_value"] = 7.0
    if random.random() < 0.5:
        constants["sizes"] = np.int64([2, 2, *(_extent(random, rank) for _ in range(rank))])
    else:
        constants["scales"] = np.float32([1, 1, *(random.choice(SCALES) for _ in range(rank))])
        least = math.ceil(1 / constants["scales"].min())
    inputs = _x(rank) | dict.fromkeys(constants)
    if "sizes" in constants and opset > 11:
        del constants["scales"]
        inputs = {name if name != "scales" else "": shape for name, shape in inputs.items()}
    made = _onnx("Resize", opset, rank, inputs, attributes, **constants)
    # At an edge, ONNX Runtime then adds up a pixel's weights of both signs before it multiplies.
    special = (math.nan,) if mode == "cubic" and "antialias" in attributes else SPECIAL
    crops = placing == "tf_crop_and_resize"
    return Case(*made, _only_an_image(), rank, least, mode == "nearest", crops, special)


def upsample(random):
    name, opset = random.choice((("Upsample", 7), ("Upsample", 9), ("Resize", 10)))
    attributes = {"mode": random.choice(("nearest", "linear"))}
    allowed = [scale for scale in SCALES if scale >= 1 or name == "Resize"]
    scales = np.float32([1, 1, *random.choices(allowed, k=2)])
    if opset == 7:
        made = _onnx(name, opset, 2, _x(2), attributes | {"scales": scales.tolist()})
    else:
        made = _onnx(name, opset, 2, _x(2) | {"scales": None}, attributes, scales=scales)
    least = math.ceil(1 / scales.min())
    return Case(*made, _only_an_image(), 2, least, is_exact=attributes["mode"] == "nearest")


def onnx_grid_sample(random):
    rank, opset = random.choice(((2, 16), (2, 20), (3, 20)))
    mode = random.choice(("nearest", "linear", *["cubic"] * (rank == 2)))
    attributes = {
        "mode": mode if opset == 20 or mode == "nearest" else f"bi{mode}",
        "padding_mode": random.choice(PADDINGS),
        "align_corners": random.randrange(2),
    }
    inputs = _x(rank) | {"grid": [2, *[5] * rank, rank]}
    made = _onnx("GridSample", opset, rank, inputs, attributes)
    return Case(*made, _image_and_grid(rank), rank, is_exact=mode == "nearest")


def roi_align(random):
    opset = random.choice((10, 16))
    attributes = {
        "mode": random.choice(("avg", "max")),
        "output_height": random.randint(1, 4),
        "output_width": random.randint(1, 4),
        "sampling_ratio": random.randint(0, 3),
        "spatial_scale": random.choice((1.0, 0.25, 0.3)),
    }
    if opset == 16:
        placing = random.choice(("half_pixel", "output_half_pixel"))
        attributes["coordinate_transformation_mode"] = placing

    def arguments(extents, spoil):
        reach = torch.tensor(extents[::-1]) / attributes["spatial_scale"]
        starts = (torch.rand(6, 2) * 1.4 - 0.4) * reach
        # ONNX Runtime's maximum hides NaN or not by the order of its terms.
        image = spoil(_image(extents)) if attributes["mode"] == "avg" else _image(extents)
        return image, torch.cat([starts, starts + torch.rand(6, 2) * reach], 1)

    inputs = _x(2) | {"boxes": [6, 4], "images": None}
    made = _onnx("RoiAlign", opset, 2, inputs, attributes, images=np.arange(6) % 2)
    return Case(*made, arguments, 2)


def onnx_affine_grid(random):
    rank = random.randint(2, 3)
    # An aligned axis of one element has no agreed meaning. PyTorch's, and ours, is the centre.
    size = np.int64([2, 2, *(_extent(random, rank, 2) for _ in range(rank))])
    inputs = {"theta": [2, rank, rank + 1], "size": None}
    made = _onnx("AffineGrid", 20, rank, inputs, {"align_corners": random.randrange(2)}, size=size)
    return Case(
        *made, lambda extents, spoil: (_image(extents), spoil(torch.randn(inputs["theta"]))), rank
    )


FAMILIES = {
    each.__name__: each
    for each in (
        *(interpolate, adaptive_pool, grid_sample, affine_grid),
        *(resize, upsample, onnx_grid_sample, roi_align, onnx_affine_grid),
    )
}


def _spoiled(special, x):
    x = x.clone()
    for place in (0, -1, *torch.randint(x.numel(), (x.numel() // 100 + 3,))):
        x.view(-1)[place] = special[torch.randint(len(special), ())]
    return x


def _reference(model):
    if not isinstance(model, onnx.ModelProto):
        return model
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [each.name for each in model.graph.input]

    def run(*arguments):
        (result,) = session.run(None, {n: x.numpy() for n, x in zip(names, arguments, strict=True)})
        return torch.from_numpy(result)

    return run


def _compiled(case, example, is_dynamic):
    if isinstance(case.model, onnx.ModelProto):
        shapes = None if is_dynamic else False
    else:
        axes = dict.fromkeys(range(2, 2 + case.rank), Dim.DYNAMIC)
        shapes = (axes, *[None] * (len(example) - 1)) if is_dynamic else None
    return eggfuse.optimize(case.model, example, dynamic_shapes=shapes, threads=1)


def difference(got, want, with_large, is_exact):
    """How they disagree, if they do.

    A reference may give NaN only because it weights an infinite pixel by zero. Then its result
    `with_large` values in the image, in place of the special ones, is right too.
    """
    if isinstance(want, tuple):
        found = (difference(*each, is_exact) for each in zip(got, want, with_large, strict=True))
        return next(filter(None, found), None)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"{got.dtype}{list(got.shape)} for {want.dtype}{list(want.shape)}"
    # A place near 300 is rounded by 3e-5, and neighbouring pixels differ by up to 6.
    tolerance = {"rtol": 0, "atol": 0 if is_exact else 2e-4, "equal_nan": True}
    unbounded = with_large.where(with_large.abs() < _LARGE**0.5, with_large * math.inf)
    close = got.isclose(want, **tolerance)
    if got.is_floating_point():
        close |= want.isnan() & got.isclose(unbounded, **tolerance)
    if close.all():
        return None
    at = tuple((~close).nonzero()[0].tolist())
    return f"{(~close).sum()} of {close.numel()} differ: {got[at]} for {want[at]} at {at}"


def check(family, seed, calls=12):
    """Draws one case. Gives its first disagreement, or None. An odd seed makes it dynamic."""
    random = Random(f"{family} {seed}")
    torch.manual_seed(seed)
    case = FAMILIES[family](random)
    is_dynamic = seed % 2 == 1 and family != "affine_grid"  # whose sizes PyTorch's capture fixes
    reference, fast, extents = _reference(case.model), None, None
    for call in range(calls if is_dynamic else 3):
        if is_dynamic or not extents:
            # Capture fixes an example's extent if the result's is 1.
            least = case.least * (2 if is_dynamic and not call else 1)
            extents = [_extent(random, case.rank, least) for _ in range(case.rank)]
        spoil = functools.partial(_spoiled, case.special) if call % 3 == 2 else torch.clone
        arguments = case.arguments(extents, spoil)
        want = reference(*arguments)
        fast = fast or _compiled(case, arguments, is_dynamic)
        if case.crops and any(map(operator.eq, want.shape[2:], extents)):
            continue  # ONNX Runtime does not crop such an axis. The standard and TensorFlow do.
        with_large = reference(arguments[0].nan_to_num(_LARGE, _LARGE, -_LARGE), *arguments[1:])
        if fault := difference(fast(*arguments), want, with_large, case.is_exact):
            return f"{family} {seed}, call {call}: {case.title} on {extents}: {fault}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--cases", type=int, default=200, help="of each family")
    options = parser.parse_args()
    logging.getLogger("eggfuse").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    failed = 0
    for family in options.only:
        seeds = range(options.first, options.first + options.cases)
        faults = 0
        for fault in filter(None, (check(family, seed) for seed in seeds)):
            print(fault, flush=True)
            faults += 1
        print(f"{family}: {len(seeds) - faults} of {len(seeds)} cases agree", flush=True)
        failed += faults
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()
