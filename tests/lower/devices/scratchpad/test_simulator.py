"""The cluster's simulator: what it computes, how it shares bandwidth, and what it rejects."""

import numpy as np
import pytest

import eggfuse
from benchmarks import ftmatrix_assembly
from eggfuse.targets.hardware import ProgramError

AM, GSM = 0x1000_0000, 0x2000_0000
# s1 is the core, s2 the stride of a word, s3 and s4 the buffers, s5 and s6 the chip's memories.
START = f"""
    core s1 | addi s2, s0, 4
    high s3, 1 | high s4, 2
    addi s5, s0, {AM} | addi s6, s0, {GSM}
    addi s7, s0, 32 | addi s8, s0, 1
    dma.shape s7, s2, s2, 0
"""
ONLY_THE_FIRST = "blt s0, s1, end"
X = np.arange(32, dtype=np.float32)


@pytest.fixture(scope="module")
def target():
    return eggfuse.targets.get("ftmatrix")


def run(target, *lines, buffers=(0 * X, X)):
    return target.simulate("\n".join([START, *lines, "end: halt"]), *buffers)


def test_a_program_computes_on_copies_of_its_buffers(target):
    done = run(
        target,
        *(ONLY_THE_FIRST, "dma.copy s4, s5, s0, 1", "dma.wait s0", "vload v0, s5, 0"),
        *("vfma v1, v0, v0, v0", "vstore v1, s5, 0", "dma.copy s5, s3, s0, 1", "dma.wait s0"),
    )
    np.testing.assert_array_equal(done.buffers[0], X * X + X)
    assert (done.bytes_read, done.bytes_written) == (128, 128)


def test_an_instruction_waits_for_its_operands_and_a_packet_takes_one_cycle(target):
    def cycles(*lines):
        return run(target, *lines).cycles - run(target).cycles

    assert cycles("vfma v0, v1, v1, v1 | vfma v2, v1, v1, v1 | vfma v3, v1, v1, v1") == 1
    assert cycles("vfma v0, v1, v1, v1", "vfma v2, v0, v1, v1") == 1 + 6


def test_gather_and_scatter_follow_a_list(target):
    done = run(
        target,
        *(ONLY_THE_FIRST, "addi s9, s0, 64 | addi s10, s0, 16", "addi s11, s0, 2"),
        *("store s9, s0, 0 | store s0, s0, 4", "dma.shape s10, s2, s2, 0"),
        *("dma.shape s11, s0, s9, 1", "dma.gather s4, s5, s0, 2", "dma.wait s0"),
        *("dma.copy s5, s3, s0, 1", "dma.shape s11, s9, s0, 1", "high s12, 3"),
        *("dma.scatter s5, s12, s0, 2", "dma.wait s0"),
        buffers=(0 * X, X, 0 * X),
    )
    np.testing.assert_array_equal(done.buffers[0][:16], X[16:])
    np.testing.assert_array_equal(done.buffers[2], X)


def test_the_cores_share_main_memorys_bandwidth(target):
    words = 1 << 17
    lines = f"addi s7, s0, {words}", "dma.shape s7, s2, s2, 0", "dma.copy s3, s5, s0, 1"
    one, eight = (
        run(target, *first, *lines, "dma.wait s0", buffers=[np.zeros(words, np.float32)]).cycles
        for first in ([ONLY_THE_FIRST], [])
    )
    least = 4 * words / (42.6 / 1.8)
    assert least < one < least + 300 and 8 * least < eight < 8 * least + 300


FIRST_WRITES = "blt s0, s1, skip", "dma.copy s4, s6, s0, 1"
ALL_READ = "dma.copy s6, s5, s8, 1", "dma.wait s8"


def test_a_wait_and_a_barrier_order_the_shared_memory(target):
    lines = *FIRST_WRITES, "dma.wait s0", "skip: barrier", *ALL_READ, "barrier"
    assert run(target, *lines, "blt s0, s1, end", "dma.copy s5, s6, s0, 1", "dma.wait s0").cycles


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        (
            ["dma.copy s4, s5, s0, 1", "vload v0, s5, 0"],
            r"vload v0.*reads 0x10000000.*not been awaited",
        ),
        (["dma.copy s4, s0, s0, 1", "dma.wait s8", "load s9, s0, 124"], "not been awaited"),
        (["dma.copy s5, s3, s0, 1", "vstore v0, s5, 124"], "overwrites 0x1000007c"),
        (["dma.copy s4, s5, s0, 1", "dma.copy s5, s6, s8, 1"], "reads 0x10000000"),
        ([ONLY_THE_FIRST, "dma.copy s4, s6, s0, 1", *ALL_READ], "a transfer is writing"),
        ([*FIRST_WRITES, "dma.wait s0", "skip:", *ALL_READ], "a barrier is missing"),
        ([*FIRST_WRITES, "skip: barrier", "bge s0, s1, end", *ALL_READ], "race"),
        ([*ALL_READ, ONLY_THE_FIRST, "dma.copy s4, s6, s0, 1"], "may be reading: a barrier"),
        (["dma.copy s5, s3, s0, 1", "dma.wait s0"], "may be writing: a barrier"),
        (["store.far s1, s3, 0"], "a barrier is missing"),
        (["dma.copy s4, s5, s8, 1"], "ends before channel 1 was awaited"),
        ([ONLY_THE_FIRST, "barrier"], "barrier that others never reach"),
        (["dma.copy s5, s0, s0, 1"], "cannot join a core's own memories"),
        (["addi s4, s4, 4", "dma.copy s4, s5, s0, 1"], "runs off the end"),
        (["high s9, 3", "dma.copy s9, s5, s0, 1"], "no memory at 0x300000000"),
        (["vload v0, s0, 0"], "not the address of a word of the vector memory"),
        (["dma.wait s7"], "no channel 32"),
        ([" | ".join(["vload v0, s5, 0"] * 3)], "no slot left"),
        (["fma v0, v0, v0, v0"], "Line .*fma takes sN, sN, sN, sN"),
        (["addi s64, s0, 0"], "64 does not fit"),
        (["blt s0, s1, nowhere"], "no label nowhere"),
    ],
)
def test_a_faulty_program_is_rejected(target, lines, complaint):
    with pytest.raises(ProgramError, match=complaint):
        run(target, *lines)


def test_a_listing_assembles_to_the_words_that_it_came_from(target):
    words = target.assemble(ftmatrix_assembly.dot(1 << 15, cores=8))
    np.testing.assert_array_equal(target.assemble(target.disassemble(words)), words)
    x = np.linspace(0, 1, 1 << 15, dtype=np.float32)
    (total, *_) = target.simulate(words, np.zeros((), np.float32), x, x).buffers
    np.testing.assert_allclose(total, x @ x, rtol=1e-5)
