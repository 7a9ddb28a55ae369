"""Hand-scheduled assembly for the default ftmatrix target, which the compiler is measured against.

Nothing here uses the compiler. Each kernel is a list of packets for one shape of problem, with
Python as its macro processor. The result is the first buffer, and the operands follow.
"""

import itertools
import struct
from collections.abc import Callable, Iterator

AM, GSM, VECTOR = 0x1000_0000, 0x2000_0000, 128  # bytes
ZERO, CORE, FOUR, RESULT, FIRST, SECOND = "s0", "s1", "s2", "s3", "s4", "s5"
Lines = Iterator[str]


def _start() -> Lines:
    yield f"core {CORE} | addi {FOUR}, {ZERO}, 4"
    yield f"high {RESULT}, 1 | high {FIRST}, 2"
    yield f"high {SECOND}, 3"


def _dma(source: tuple[str, int], target: tuple[str, int], channel: int, *shape: int) -> Lines:
    """Each end is a register and an offset. The shape is words, then rows and their two pitches."""
    yield f"addi s56, {ZERO}, {shape[0]} | addi s57, {source[0]}, {source[1]}"
    ends = f"addi s58, {target[0]}, {target[1]} | addi s59, {ZERO}, {channel}"
    yield f"dma.shape s56, {FOUR}, {FOUR}, 0 | {ends}"
    if shape[1:]:
        yield f"addi s60, {ZERO}, {shape[1]} | addi s61, {ZERO}, {shape[2]}"
        yield f"addi s62, {ZERO}, {shape[3]}"
        yield "dma.shape s60, s61, s62, 1"
    yield f"dma.copy s57, s58, s59, {1 + bool(shape[1:])}"


def _wait(*channels: int) -> Lines:
    for channel in channels:
        yield f"addi s63, {ZERO}, {channel}"
        yield "dma.wait s63"


def _loop(name: str, pointer: str, step: int, end: int, body: list[str]) -> Lines:
    """The body's last packet must leave an arithmetic and the control slot free."""
    yield f"addi {pointer}, {ZERO}, 0 | addi s55, {ZERO}, {end}"
    yield f"{name}:"
    yield from body[:-1]
    yield f"{body[-1]} | addi {pointer}, {pointer}, {step}"
    yield f"blt {pointer}, s55, {name}"


def _pairs(instructions: list[str], width: int = 2) -> list[str]:
    return [" | ".join(instructions[at : at + width]) for at in range(0, len(instructions), width)]


def _constant(register: str, number: float) -> str:
    return f"vconst {register}, {struct.unpack('<i', struct.pack('<f', number))[0]}"


# Kernels that main memory limits. Three buffers keep its queue full from the first cycle to the
# last, and blocks are small, so that the last one's arithmetic adds little.

_BLOCK = 4096  # words
_BYTES = 4 * _BLOCK
_KEPT = AM + 9 * _BYTES  # where a vector that every block needs lies


def _streaming(
    blocks: int, operands: list[str], compute: Callable[[int, list[int], int], Lines], stores: bool
) -> Lines:
    """Each core takes `blocks` consecutive blocks of each operand, and perhaps of the result."""
    for base in (*operands, *[RESULT] * stores):
        yield f"scale {base}, {base}, {CORE}, {blocks * _BYTES}"

    def place(block: int, stream: int) -> int:
        return AM + (block % 3 * 3 + stream) * _BYTES

    for block in range(-2, blocks):
        for stream, base in enumerate(operands if block + 2 < blocks else ()):
            ends = (base, (block + 2) * _BYTES), (ZERO, place(block + 2, stream))
            yield from _dma(*ends, (block + 2) % 3, _BLOCK)
        if block >= 0:
            yield from _wait(block % 3, *[3 + block % 3] * stores)
            yield from compute(block, [place(block, 0), place(block, 1)], place(block, 2))
        if block >= 0 and stores:
            yield from _dma(
                (ZERO, place(block, 2)), (RESULT, block * _BYTES), 3 + block % 3, _BLOCK
            )
    yield from _wait(3, 4, 5)


def _mapping(name: str, sources: list[int], target: int, *stages: str) -> Lines:
    """Sixteen vectors a round. In a stage, {x} and {y} stand for their registers."""
    each = [{"x": f"v{at}", "y": f"v{16 + at}", "at": at * VECTOR} for at in range(16)]
    loads = [
        f"vload {names[letter]}, s10, {source + names['at']}"
        for names in each
        for letter, source in zip("xy", sources, strict=False)
    ]
    body = _pairs(loads)
    for stage in stages:
        body += _pairs([stage.format(**names) for names in each], 3)
    body += _pairs([f"vstore {names['x']}, s10, {target + names['at']}" for names in each])
    return _loop(name, "s10", 16 * VECTOR, _BYTES, body)


def _program(*parts: Lines | list[str]) -> str:
    return "\n".join(itertools.chain(_start(), *parts, ["halt"]))


def scal(size: int, a: float, cores: int) -> str:
    def compute(block: int, sources: list[int], target: int) -> Lines:
        return _mapping(f"block{block}", sources[:1], target, "vfmul {x}, {x}, v62")

    blocks = _streaming(size // _BLOCK // cores, [FIRST], compute, stores=True)
    return _program([_constant("v62", a)], blocks)


def axpby(size: int, a: float, b: float, cores: int) -> str:
    def compute(block: int, sources: list[int], target: int) -> Lines:
        stages = "vfmul {y}, {y}, v63", "vfma {x}, {x}, v62, {y}"
        return _mapping(f"block{block}", sources, target, *stages)

    blocks = _streaming(size // _BLOCK // cores, [FIRST, SECOND], compute, stores=True)
    return _program([f"{_constant('v62', a)} | {_constant('v63', b)}"], blocks)


def broadcast_add(rows: int, columns: int, cores: int) -> str:
    """The vector is repeated to the length of a block as it is loaded."""

    def compute(block: int, sources: list[int], target: int) -> Lines:
        return _mapping(f"block{block}", [sources[0], _KEPT], target, "vfadd {x}, {x}, {y}")

    repeated = _dma((SECOND, 0), (ZERO, _KEPT), 0, columns, _BLOCK // columns, 0, 4 * columns)
    blocks = _streaming(rows * columns // _BLOCK // cores, [FIRST], compute, stores=True)
    return _program(repeated, blocks)


def _multiply_add(name: str, left: int, right: int, end: int) -> Lines:
    """Adds products into v32 to v47."""
    loads = [
        f"vload v{at}, s10, {left + at * VECTOR} | vload v{16 + at}, s10, {right + at * VECTOR}"
        for at in range(16)
    ]
    sums = [f"vfma v{32 + at}, v{at}, v{16 + at}, v{32 + at}" for at in range(16)]
    body = [*loads[:5], *map(" | ".join, zip(loads[5:], sums, strict=False)), *_pairs(sums[11:], 3)]
    return _loop(name, "s10", 16 * VECTOR, end, body)


def _clear() -> list[str]:
    return _pairs([f"vconst v{32 + at}, 0" for at in range(16)])


def _total(address: int) -> Lines:
    """Stores the sum of v32 to v47 in the scalar memory."""
    for half in (8, 4, 2, 1):
        yield from _pairs([f"vfadd v{32 + n}, v{32 + n}, v{32 + half + n}" for n in range(half)], 3)
    yield "vfold.add s11, v32"
    yield f"store s11, {ZERO}, {address}"


def gemv(rows: int, cores: int) -> str:
    """For rows of 4096 elements."""

    def compute(row: int, sources: list[int], _: int) -> Lines:
        yield from _clear()
        yield from _multiply_add(f"row{row}", sources[0], _KEPT, _BYTES)
        yield from _total(4 * row)

    own = rows // cores
    return _program(
        _dma((SECOND, 0), (ZERO, _KEPT), 0, _BLOCK),
        _streaming(own, [FIRST], compute, stores=False),
        [f"scale {RESULT}, {RESULT}, {CORE}, {4 * own}"],
        _dma((ZERO, 0), (RESULT, 0), 0, own),
        _wait(0),
    )


def dot(size: int, cores: int) -> str:
    """The cores leave their sums in the shared memory, and the first adds them up."""

    def compute(block: int, sources: list[int], _: int) -> Lines:
        return _multiply_add(f"block{block}", *sources, _BYTES)

    loads = [f"load.far s{20 + core}, {ZERO}, {GSM + 4 * core}" for core in range(cores)]
    return _program(
        _clear(),
        _streaming(size // _BLOCK // cores, [FIRST, SECOND], compute, stores=False),
        _total(0),
        [f"scale s12, {ZERO}, {CORE}, 4", f"store.far s11, s12, {GSM}", "barrier"],
        [f"blt {ZERO}, {CORE}, end", *_pairs(loads)],
        [f"fadd s20, s20, s{20 + core}" for core in range(1, cores)],
        [f"store.far s20, {RESULT}, 0", "end:"],
    )


# The matrix product, 1024 cubed. A core's tile is 64 x 512, and 128 deep: its two copies of each
# operand and of the result fill both memories exactly. The right operand is fetched once, an
# eighth by each core, and kept in the shared memory.

_N, _ROWS, _COLUMNS, _DEPTH = 1024, 64, 512, 128
_A_BYTES, _B_BYTES, _C_BYTES = 4 * _ROWS * _DEPTH, 4 * _DEPTH * _COLUMNS, 4 * _ROWS * _COLUMNS
_PITCH, _PANEL = 4 * _COLUMNS, 4 * VECTOR
_STRIP = 8 * _PITCH
_CHUNKS, _TILES = _N // _DEPTH, 32
_A0, _B0, _C0, _TILE, _END, _RETURN, _A, _B, _C, _OLD_C, _NEXT_A, _NEXT_B = (
    f"s{number}" for number in range(20, 32)
)


def _operands(a: str, b: str, step: int) -> list[str]:
    """Packets that load one step's operands, into the registers that the step before leaves."""
    rows = [
        f"vbroadcast v{32 + step % 2 * 8 + row}, {a}, {4 * (row * _DEPTH + step)}"
        for row in range(8)
    ]
    columns = [
        f"vload v{48 + step % 2 * 4 + n}, {b}, {step * _PITCH + n * VECTOR}" for n in range(4)
    ]
    return [" | ".join(rows[at : at + 2] + columns[at : at + 2]) for at in range(0, 8, 2)]


def _multiply(number: int) -> str:
    step, total = divmod(number, 32)
    factors = f"v{32 + step % 2 * 8 + total // 4}, v{48 + step % 2 * 4 + total % 4}"
    return f"vfma v{total}, {factors}, v{total}" if step else f"vfmul v{total}, {factors}"


def _sum_at(total: int) -> int:
    return total // 4 * _PITCH + total % 4 * VECTOR


def _pointers(tile: str, a: str, b: str, c: str) -> list[str]:
    return [
        f"and s40, {tile}, s46 | shr s41, {tile}, s47",
        f"scale {a}, {_A0}, s41, {4 * 8 * _DEPTH} | scale {b}, {_B0}, s40, {_PANEL}",
        f"scale s42, {_C0}, s41, {_STRIP}",
        f"scale {c}, s42, s40, {_PANEL}",
    ]


def _tiles(name: str, adds: bool) -> Lines:
    """A routine for a run of register tiles, each of 8 rows by 4 vectors, in straight code.

    Three multiply-adds fill every packet. A tile's sums, in v0 to v31, are stored as the next tile
    starts. What earlier chunks left is added on the way, and pointers move in the idle slots.
    """
    work = [[_multiply(number)] for number in range(32, 32 * _DEPTH)]
    for total in range(32 * adds):  # midway between two multiply-adds of the same sum
        work[32 * (8 + total) + total + 18].append(f"vfadd v{total}, v{total}, v{56 + total % 8}")
    starts = list(itertools.accumulate(map(len, work), initial=0))
    packets = [[each] for each in _pairs(list(itertools.chain(*work)), 3)]

    def beside(step: int, lines: list[str], first: int = 0, apart: int = 1) -> None:
        for at, line in enumerate(lines):
            packets[starts[32 * (step - 1)] // 3 + first + at * apart].append(line)

    for step in range(1, _DEPTH):
        last = step + 1 == _DEPTH
        beside(step, _operands(_NEXT_A, _NEXT_B, 0) if last else _operands(_A, _B, step + 1))
    for total in range(32 * adds):
        beside(6 + total, [f"vload v{56 + total % 8}, {_C}, {_sum_at(total)}"], first=5)
    # The last tile loads its own first operands again, rather than any that have yet to come.
    advance = [f"addi s43, {_TILE}, 1", f"lt s44, s43, {_END}", f"select s45, s44, s43, {_TILE}"]
    advance += [f"move {_TILE}, s43 | move {_OLD_C}, {_C}", *_pointers("s45", _NEXT_A, _NEXT_B, _C)]
    beside(64, advance, apart=3)
    packets[-2].append(f"move {_A}, {_NEXT_A} | move {_B}, {_NEXT_B}")
    packets[-1].append(f"blt {_TILE}, {_END}, {name}.again")

    stores = [f"vstore v{total}, {_OLD_C}, {_sum_at(total)}" for total in range(32)]
    first = list(map(_multiply, range(32)))
    yield from (f"{name}:", *_pointers(_TILE, _A, _B, _C), *_operands(_A, _B, 0))
    yield from (*_operands(_A, _B, 1), *_pairs(first, 3), f"bge {ZERO}, {ZERO}, {name}.rest")
    yield f"{name}.again:"
    yield from _operands(_A, _B, 1)[:2]
    later = [*_operands(_A, _B, 1)[2:], *[""] * 14]
    for parts in zip(_pairs(stores), _pairs(first), later, strict=True):
        yield " | ".join(filter(None, parts))
    yield from (f"{name}.rest:", *map(" | ".join, packets), *_pairs(stores))
    yield f"bge {ZERO}, {ZERO}, return"


def _returning(low: int, high: int) -> Lines:
    """There is no indirect branch, so a routine finds its caller by halving."""
    if high - low == 1:
        yield f"bge {ZERO}, {ZERO}, back{low}"
        return
    middle = (low + high) // 2
    yield from (f"addi s40, {ZERO}, {middle}", f"bge {_RETURN}, s40, from{middle}")
    yield from (*_returning(low, middle), f"from{middle}:", *_returning(middle, high))


def gemm(cores: int) -> str:
    own, across = _N // cores, _N // _COLUMNS
    steps, kept, calls = own // _ROWS * across * _CHUNKS, across * _CHUNKS, itertools.count()
    loads, handouts, fetches, stores, quarters = 0, 1, 2, 3, 4

    def c_of(item: int) -> int:
        return AM + 2 * _B_BYTES + item % 2 * _C_BYTES

    def load(step: int, channel: int = loads, first: int = 0, rows: int = _ROWS) -> Lines:
        source = FIRST, 4 * ((step // kept * _ROWS + first) * _N + step % _CHUNKS * _DEPTH)
        target = ZERO, step % 2 * _A_BYTES + 4 * first * _DEPTH
        return _dma(source, target, channel, _DEPTH, rows, 4 * _N, 4 * _DEPTH)

    def fetch(step: int, channel: int = fetches, first: int = 0, rows: int = _DEPTH) -> Lines:
        part = rows // cores
        yield f"scale s12, {SECOND}, {CORE}, {4 * _N * part}"
        yield f"scale s13, {ZERO}, {CORE}, {_PITCH * part}"
        source = "s12", 4 * ((step % _CHUNKS * _DEPTH + first) * _N + step // _CHUNKS * _COLUMNS)
        target = "s13", GSM + step * _B_BYTES + first * _PITCH
        yield from _dma(source, target, channel, _COLUMNS, part, 4 * _N, _PITCH)

    def hand_out(step: int, first: int = 0, rows: int = _DEPTH) -> Lines:
        source = ZERO, GSM + step % kept * _B_BYTES + first * _PITCH
        target = ZERO, AM + step % 2 * _B_BYTES + first * _PITCH
        return _dma(source, target, handouts, rows * _COLUMNS)

    def store(item: int, strip: int, strips: int = 1) -> Lines:
        target = RESULT, 4 * ((item // across * _ROWS + 8 * strip) * _N + item % across * _COLUMNS)
        source = ZERO, c_of(item) + strip * _STRIP
        return _dma(source, target, stores, _COLUMNS, 8 * strips, _PITCH, 4 * _N)

    def compute(step: int, first: int, end: int) -> Lines:
        call = next(calls)
        a, b = step % 2 * _A_BYTES, AM + step % 2 * _B_BYTES
        yield f"addi {_A0}, {ZERO}, {a} | addi {_B0}, {ZERO}, {b}"
        yield f"addi {_C0}, {ZERO}, {c_of(step // _CHUNKS)} | addi {_RETURN}, {ZERO}, {call}"
        jump = f"bge {ZERO}, {ZERO}, {'adding' if step % _CHUNKS else 'starting'}"
        yield f"addi {_TILE}, {ZERO}, {first} | addi {_END}, {ZERO}, {end} | {jump}"
        yield f"back{call}:"

    def opening() -> Lines:
        """The first operands come in pieces, so that the arithmetic starts early."""
        yield f"scale {FIRST}, {FIRST}, {CORE}, {4 * own * _N} | addi s46, {ZERO}, 3"
        yield f"scale {RESULT}, {RESULT}, {CORE}, {4 * own * _N} | addi s47, {ZERO}, 2"
        for quarter in range(4):
            yield from fetch(0, quarters + quarter, 32 * quarter, 32)
        yield from (*load(0, quarters + 4, 0, 8), *load(0, quarters + 5, 8, 8))
        yield from (*load(0, loads, 16, _ROWS - 16), *fetch(1))
        for quarter in range(4):
            yield from (*_wait(quarters + quarter), "barrier", *hand_out(0, 32 * quarter, 32))
        yield from (*_wait(quarters + 4, handouts), *compute(0, 0, 4))
        yield from (*_wait(quarters + 5), *compute(0, 4, 8), *_wait(loads), *compute(0, 8, 16))

    def take(step: int) -> Lines:
        item, chunk = divmod(step, _CHUNKS)
        yield from _wait(loads, handouts, *[stores] * (chunk == 0))
        if step + 1 < kept:
            yield from (*_wait(fetches), "barrier")
        if step + 1 < steps:
            yield from (*load(step + 1), *hand_out(step + 1))
        if step + 2 < kept:
            yield from fetch(step + 2)
        if item and chunk < 4:  # the last result leaves a little at a time
            yield from store(item - 1, 2 * chunk, 2)
        if step + 1 < steps:
            yield from compute(step, 0 if step else 16, _TILES)
            return
        for strip in range(8):
            yield from (*compute(step, 4 * strip, 4 * strip + 4), *store(item, strip))

    main = [*opening(), *itertools.chain(*map(take, range(steps))), *_wait(stores), "halt"]
    routines = *_tiles("starting", adds=False), *_tiles("adding", adds=True)
    return _program(main, [*routines, "return:", *_returning(0, next(calls))])
