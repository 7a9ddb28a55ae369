"""Gemmini's tile operations: weight-stationary products, and what mvout can do to their sums."""

import functools
from typing import Any

import numpy as np

from eggfuse.egraph import ops
from eggfuse.targets.gemmini import costs
from eggfuse.targets.gemmini.instructions import (
    ACCUMULATOR,
    ADDS,
    BLOCK_STRIDES,
    FULL_WIDTH,
    GARBAGE,
    ONE,
    Gemmini,
)
from eggfuse.targets.hardware import (
    Add,
    Bias,
    Buffer,
    Commands,
    DType,
    Finish,
    Load,
    Operations,
    Product,
    Products,
    ProgramError,
    Region,
    Sums,
    interleave,
    rescale,
    saturate,
)

_LEFT, _RIGHT, _BIAS = range(3)  # the load set that each uses
_LARGEST_WINDOW, _LONGEST_POOLED = 3, 255


def _move_in(g: Gemmini, which: int, flags: int, region: Region) -> list[Commands]:
    dim = g.p.dim
    wide = (
        dim <= region.block_step < BLOCK_STRIDES
        or region.lines * region.rows == region.block_step < dim
    )
    address, row, rows, columns = region.tiles(dim, g.widest // dim if wide else 1)
    setting = {"block_stride": region.block_step if wide else dim, "stride": region.joined().pitch}
    return [
        g.config_ld(set=which, shrunk=bool(flags), pixel_repeats=1, scale=ONE, **setting),
        g.mvin[which](address=address, local=flags | row, local_rows=rows, local_cols=columns),
    ]


def _multiply(g: Gemmini, products: Products) -> list[Commands]:
    dim, steps = g.p.dim, products.steps(g.p.dim)
    weights = {"bd": np.where(steps.reuses, GARBAGE, steps.right), "bd_rows": dim, "bd_cols": dim}
    result = ACCUMULATOR | np.where(steps.first, 0, ADDS) | steps.result
    preload = g.preload(**weights, c=result, c_rows=steps.rows, c_cols=dim)
    left = {"a": steps.left, "a_rows": steps.rows, "a_cols": steps.depth}
    compute = g.compute(accumulated=steps.reuses, **left, bd=GARBAGE, bd_rows=dim, bd_cols=dim)
    setting = g.config_ex(weight_stationary=1, a_stride=products.left_step, c_stride=1, scale=ONE)
    return [setting, interleave(preload, compute)]


def _add_bias(g: Gemmini, sums: Sums) -> list[Commands]:
    dim, starts = g.p.dim, np.arange(0, sums.positions, g.p.dim)
    local = ACCUMULATOR | ADDS | sums.region.row + starts
    rows = np.minimum(sums.positions - starts, dim)
    return [
        g.config_ld(set=_BIAS, pixel_repeats=1, block_stride=dim, scale=ONE, stride=0),
        g.mvin[_BIAS](address=sums.bias, local=local, local_rows=rows, local_cols=dim),
    ]


def _move_out(g: Gemmini, sums: Sums, relu: bool = False, flags: int = 0) -> list[Commands]:
    region, window, flags = sums.region, sums.window, ACCUMULATOR | flags
    scale = sums.parameters["scale"][0] if sums.parameters else np.float32(1)
    if not np.isfinite(scale) or (relu and scale < 0):
        raise ProgramError(f"Gemmini cannot scale by {scale}{' before a ReLU' * relu}")
    setting = {"act": relu, "scale": scale.view(np.uint32)}
    if window is None:
        address, row, rows, columns = region.tiles(g.p.dim)
        return [
            g.config_st(**setting, stride=region.joined().pitch),
            g.mvout(address=address, local=flags | row, local_rows=rows, local_cols=columns),
        ]
    setting |= {"pool_size": window.size[0], "pool_stride": window.stride[0]}
    setting |= {"upad": window.before[0], "lpad": window.before[1]}
    setting |= {"orows": window.sums[0], "ocols": window.sums[1]}
    setting |= {"porows": region.lines, "pocols": region.rows}
    return [
        g.config_st(**setting, stride=region.pitch, pool_out_dim=region.line_pitch // region.pitch),
        g.mvout(address=region.address, local=flags | region.row, local_cols=region.columns),
    ]


def _can_pool(pool: Any, sums: Any) -> bool:
    square = len(pool.size) == 2 and len(set(pool.size)) == len(set(pool.stride)) == 1
    small = max(*pool.size, *pool.stride) <= _LARGEST_WINDOW
    return bool(square and small and pool(sums).shape[-1] <= _LONGEST_POOLED)


def operations(g: Gemmini) -> Operations:
    dim, half = g.p.dim, g.scratchpad.rows // 2
    moving_in, moving_out = (functools.partial(f, g) for f in (costs.moving_in, costs.moving_out))

    def finish(name: str, meaning: Any, relu: bool, **fields: Any) -> Finish:
        emit = functools.partial(_move_out, g, relu=relu)
        return Finish(name, meaning, emit, **{"cycles": moving_out, **fields})

    def load(which: int, rows: range) -> Load:
        return Load(Buffer(g.scratchpad, rows), functools.partial(_move_in, g, which, 0), moving_in)

    scaled: dict[str, Any] = {"parameters": {"scale": DType.float32}, "shared": dim}
    return Operations(
        # Each half of each operand has a bank to itself, so that no two streams take turns.
        Product(
            left=load(_LEFT, range(half)),
            right=load(_RIGHT, range(half, 2 * half)),
            result=Buffer(g.accumulator),
            emit=functools.partial(_multiply, g),
            cycles=functools.partial(costs.multiplying, g),
            ragged=True,
        ),
        finishes=[
            Finish(
                "int32",
                lambda sums: sums,
                functools.partial(_move_out, g, flags=FULL_WIDTH),
                cycles=functools.partial(moving_out, size=4),
            ),
            finish("saturate", lambda sums: saturate(sums), False),
            finish("saturate_relu", lambda sums: ops.relu(saturate(sums)), True),
            finish("rescale", lambda sums, scale: rescale(sums, scale), False, **scaled),
            finish(
                "rescale_relu", lambda sums, scale: ops.relu(rescale(sums, scale)), True, **scaled
            ),
            # Its padding is zero, which is right only after a ReLU.
            finish(
                "rescale_relu_pool",
                lambda sums, scale, pool: pool(ops.relu(rescale(sums, scale))),
                True,
                **scaled,
                when=_can_pool,
                longest=_LONGEST_POOLED,
                cycles=functools.partial(costs.pooling, g),
            ),
        ],
        bias=Bias(
            functools.partial(_add_bias, g),
            cycles=functools.partial(costs.adding_bias, g),
        ),
        add=Add(
            lambda region, adds: _move_in(g, int(adds), ACCUMULATOR | ADDS * adds, region),
            moving_in,
        ),
        opening=[g.flush()],
        closing=[g.fence()],
        latency=costs.latency(g),
    )
