"""What Gemmini's simulator rejects, how it keeps time, and its output for real hardware."""

import shutil
import subprocess

import numpy as np
import pytest

import eggfuse
from benchmarks.accelerators import PUBLISHED, usual_recipe
from eggfuse.targets.gemmini.instructions import ACCUMULATOR, ADDS, GARBAGE, ONE
from eggfuse.targets.hardware import ProgramError
from support.accelerators import int8, machine

SETUP = f"""
config_ex weight_stationary=1 a_stride=1 c_stride=1 scale={ONE}
config_ld block_stride=16 scale={ONE} stride=16
config_st stride=16 scale={ONE}
"""
TILE = "local_rows=16 local_cols=16"
LOOP = f"""config_ld set=1 block_stride=16 scale={ONE} stride=16
loop_ws_bounds i=1 j=1 k=1
loop_ws_addresses_ab
loop_ws_addresses_dc
loop_ws_pitches_ab
loop_ws_pitches_dc
"""


def run(listing, memory=bytes(2048), setup=SETUP):
    return machine("gemmini").simulate(machine("gemmini").assemble(setup + listing), memory)


def pair(a, b):
    return (
        f"preload bd={b} bd_rows=16 bd_cols=16 c={ACCUMULATOR} c_rows=16 c_cols=16\n"
        f"compute a={a} a_rows=16 a_cols=16 bd={GARBAGE}\n"
    )


def test_encodings_are_those_of_the_manual():
    target = machine("gemmini")
    program = target.assemble(
        f"config_ex weight_stationary=1 a_stride=1 c_stride=1 scale={ONE}\n"
        f"config_ld pixel_repeats=1 block_stride=16 scale={ONE} stride=64\n"
        "config_st act=1 stride=64 scale=0x3F000000"
    )
    assert program == [
        [0, 0x3F80000000010004, 0x0001000000000000],
        [0, 0x3F80000000100101, 64],
        [0, 6, 0x3F00000000000040],
    ]
    assert np.frombuffer(target.binary([[2, 7, 9]]), "<u8").tolist() == [0x04B5307B, 7, 9]


@pytest.mark.parametrize(
    ("listing", "complaint"),
    [
        (f"mvin address=1800 {TILE}", "address 2040 is out of range"),
        (f"mvin address=64 local=16380 {TILE}", "row 16384 is out of range"),
        (f"mvout address=64 {TILE}", "row 0 of scratchpad, which is undefined"),
        (f"mvin local_rows=16 local_cols=8\nmvout address=64 {TILE}", "undefined"),
        (f"mvin2 address=64 {TILE}", r"config_ld\.shrunk, which is undefined"),
        ("mvin address=64 local_rows=17 local_cols=16", "too many rows"),
        (f"mvin local={ACCUMULATOR} local_rows=1 local_cols=17", "1 to 16 columns"),
        (f"compute bd={GARBAGE}", "must follow a preload"),
        ("config_ex weight_stationary=1 a_transpose=1 b_transpose=1", "cannot transpose"),
        (f"mvin {TILE}\nmvout address=64 {TILE}\nmvin address=300 local=32 {TILE}", "fence"),
        (f"mvin address=64 {TILE}\nmvout address=64 {TILE}", "overwrites memory.*fence"),
    ],
)
def test_rejects(listing, complaint):
    with pytest.raises(ProgramError, match=complaint):
        run(listing)


@pytest.mark.parametrize("command", [[40, 0, 0], [2, 0], [2, -1, 0], "mvin", [200, 0, 0]])
def test_rejects_what_is_no_command(command):
    with pytest.raises(ProgramError, match="Command 0"):
        machine("gemmini").simulate([command], bytes(64))


@pytest.mark.parametrize(
    ("listing", "complaint"),
    [
        ("loop_ws", "Command 3 .*no loop_ws_bounds has come"),
        (f"{LOOP}loop_ws act=2", "normalisation unit"),
        (f"{LOOP}loop_ws_bounds i=8 j=8 k=1\nloop_ws", "half the accumulator"),
        (f"{LOOP}loop_ws_addresses_ab a=64 b=4000\nloop_ws", "Command 10, within loop_ws"),
        (f"nop\n{LOOP}mvout address=64 {TILE}", r"Command 10 \(mvout"),
        ("config_norm softmax=1", "normalisation unit"),
        ("loop_conv_ws_1", "loop_conv_ws is not simulated"),
        ("funct_23", "only in the RTL"),
    ],
)
def test_refuses_macros_clearly(listing, complaint):
    with pytest.raises(ProgramError, match=complaint):
        run(listing)


def test_counters_and_the_no_op_change_nothing():
    program = [[126, 1, 0], [127, 0, 0], [0, 3, 5]]
    assert machine("gemmini").simulate(program, b"abc").memory == b"abc"
    assert machine("gemmini").assemble(machine("gemmini").disassemble(program)) == program


@pytest.mark.parametrize("mode", ["plain", "a_transpose", "b_transpose", "adds"])
def test_a_loop_is_a_tiled_layer(mode):
    """The commands are packed here, as the manual gives them."""
    m, n, random = 20, 35, np.random.default_rng(0)
    k = n if mode == "adds" else 18
    a, b = (random.integers(-128, 128, x, np.int8) for x in ((m, k), (m if k == n else k, n)))
    bias = random.integers(-999, 999, n, np.int32)
    wanted = a.astype(np.int32) + b if mode == "adds" else a.astype(np.int32) @ b + bias
    a, b = a.T if mode == "a_transpose" else a, b.T if mode == "b_transpose" else b
    memory = b"".join(each.tobytes().ljust(1024) for each in (np.int8(0), a, b, bias)) + bytes(4096)
    flags = {"plain": 0, "a_transpose": 1, "b_transpose": 2, "adds": 4}[mode]
    loads = enumerate((a.shape[1], b.shape[1], 0))
    program = [
        [0, ONE << 32 | 1 << 16 | flags % 4 << 8 | 4, 1 << 48],
        *([0, ONE << 32 | 16 << 16 | at << 3 | (at < 2) << 2 | 1, pitch] for at, pitch in loads),
        [0, 2, ONE << 32 | 4 * n],
        [9, -k % 16 << 32 | -n % 16 << 16 | -m % 16, -(-k // 16) << 32 | 3 << 16 | 2],
        *([10, 1024, 2048], [11, 3072, 4096], [12, a.shape[1], b.shape[1]], [13, 0, n]),
        [8, 2 << 18 | 3, flags],
    ]
    after = machine("gemmini").simulate(program, memory).memory
    assert np.array_equal(np.frombuffer(after, np.int32, m * n, 4096).reshape(m, n), wanted)


def test_repeated_pixels_can_be_accumulated():
    rows = f"local_rows=2 local_cols=2 local={ACCUMULATOR | ADDS}"
    result = run(
        f"mvin local={ACCUMULATOR} {TILE}\n"
        f"config_ld shrunk=1 pixel_repeats=2 block_stride=16 scale={ONE} stride=2\n"
        f"mvin address=1 {rows}\nmvin address=1 {rows}\n"
        f"mvout address=64 local={ACCUMULATOR} local_rows=1 local_cols=4",
        bytes(range(128)),
    )
    assert list(result.memory[64:68]) == [2, 4, 6, 8]


def test_a_row_that_is_repeated_is_read_once():
    assert run(f"config_ld scale={ONE} stride=0\nmvin address=64 {TILE}").bytes_read == 16


def test_a_fence_orders_memory():
    memory = bytes(range(256)) * 8
    moves = [f"mvin address=256 {TILE}", f"mvout address=600 {TILE}", "fence"]
    moves += [f"mvin address=600 local=32 {TILE}", f"mvout address=1100 local=32 {TILE}"]
    assert run("\n".join(moves), memory).memory[1100:1356] == memory[256:512]


def test_repeated_pixels_pack_neighbours_into_a_row():
    result = run(
        f"config_ld pixel_repeats=2 block_stride=16 scale={ONE} stride=3\n"
        "mvin address=1 local_rows=3 local_cols=3\nmvout address=64 local_rows=2 local_cols=6",
        bytes(range(128)),
    ).memory
    assert (list(result[64:70]), list(result[80:86])) == ([1, 2, 3, 4, 5, 6], [4, 5, 6, 7, 8, 9])


def test_operands_in_one_bank_take_turns():
    def cycles_a_pair(b):
        loads = f"mvin {TILE}\nmvin local={b} {TILE}\n"
        return (run(loads + pair(0, b) * 40).cycles - run(loads + pair(0, b) * 20).cycles) / 20

    assert (cycles_a_pair(4096), cycles_a_pair(16)) == (16, 32)


def test_loads_overlap_products_unless_they_write_their_bank():
    def cycles(row):
        loads = f"mvin {TILE}\nmvin local=4096 {TILE}\n"
        extra = f"mvin address=64 local={row} {TILE}\n" if row else ""
        return run(loads + (pair(0, 4096) * 2 + extra) * 20).cycles

    assert cycles(8192) == cycles(None)
    assert cycles(64) > cycles(None) + 15 * 16


@pytest.mark.parametrize(("m", "k", "n", "published"), [PUBLISHED[0], *PUBLISHED[3:]])
def test_the_usual_recipe_is_near_the_rtl(m, k, n, published):
    listing = "\n".join(usual_recipe(m, k, n, overlapped=True))
    cycles = run(listing, bytes(64 + m * k + k * n + 4 * n + m * n), setup="").cycles
    assert cycles == pytest.approx(published, rel=0.2)


def test_exported_c_assembles(tmp_path):
    compiler = shutil.which("riscv64-linux-gnu-gcc")
    if not compiler:
        pytest.skip("needs Debian's gcc-riscv64-linux-gnu")
    target, args = machine("gemmini"), (int8(20, 33), int8(33, 18))
    fast = eggfuse.optimize(lambda x, w: x.int() @ w.int(), args, target=target)
    (trace,) = fast.traces(*args)
    *_, source = target.export(trace, tmp_path)
    subprocess.run(
        [compiler, "-O1", "-Wall", "-Werror", "-c", source, "-o", tmp_path / "o"], check=True
    )
    dump = subprocess.check_output(
        [compiler.replace("gcc", "objdump"), "-d", tmp_path / "o"], text=True
    )
    columns = [line.split("\t") for line in dump.splitlines()]
    words = [int(each[1], 16) for each in columns if len(each) > 2]
    functs = [word >> 25 for word in words if word & 0x7FFF == 0x307B]
    assert functs == [funct for funct, _, _ in trace["program"]]
