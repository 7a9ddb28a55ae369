"""What VTA's simulator rejects, and how it keeps time."""

import pytest

import eggfuse
from eggfuse.targets.hardware import ProgramError
from support.accelerators import int8, machine, replays

ONE = "y_size=1 x_size=1"
STEP = "uop_end=1 iter_out=1 iter_in=1"
RESET = f"load_uop {ONE}\ngemm reset=1 {STEP}\n"
STORE = f"store memory_type=4 dram_base=32 {ONE}"


def run(listing):
    return machine("vta").simulate(machine("vta").assemble(listing), bytes(1024))


@pytest.mark.parametrize(
    ("listing", "complaint"),
    [
        (f"load_inp dram_base=64 {ONE}\nfinish", "address 1024 is out of range"),
        (f"load_wgt sram_base=1024 {ONE}\nfinish", "row 1024 is out of range"),
        (f"{RESET}gemm {STEP}\nfinish", "row 0 of INP, which is undefined"),
        (f"load_inp {ONE}\n{RESET}gemm {STEP}\nfinish", "reads INP.*token is missing"),
        (
            f"{RESET}alu use_imm=1 {STEP} push_next=1\n{STORE} pop_prev=1\nfinish",
            "token is missing",
        ),
        ("finish pop_prev=1", "Deadlock"),
        ("load_inp pop_next=1 push_next=1\nfinish pop_prev=1 push_prev=1", "Deadlock"),
        ("load_inp push_next=1\nfinish", "never takes"),
        ("load_inp push_prev=1\nfinish", "no push_prev"),
        (f"load_out {ONE}\nfinish", "OUT cannot be loaded"),
        ("load_inp", "one finish, at its end"),
        (f"{RESET}alu alu_opcode=3 use_imm=1 imm=32 {STEP}\nfinish", "shift past 31"),
        (f"{RESET}alu alu_opcode=4 use_imm=1 {STEP}\nfinish", "no MUL"),
        (f"{RESET}gemm reset=1 uop_end=1 iter_out=2 iter_in=1\nfinish", "consecutive steps"),
        (f"{RESET}load_acc push_next=1\n{STORE} pop_prev=1\nfinish", "no step has written"),
    ],
)
def test_rejects(listing, complaint):
    with pytest.raises(ProgramError, match=complaint):
        run(listing)


def test_a_token_may_come_from_later_in_the_list():
    adding = f"alu alu_opcode=2 use_imm=1 imm=-3 {STEP} push_next=1"
    result = run(f"{STORE} pop_prev=1 push_prev=1\n{RESET}{adding}\nfinish pop_next=1")
    assert result.memory[512:528] == bytes([253]) * 16


def test_modules_overlap_unless_a_token_orders_them():
    def cycles(tokens):
        return run(
            f"load_wgt y_size=32 x_size=1 push_next={tokens}\nload_uop {ONE}\n"
            f"gemm reset=1 uop_end=1 iter_out=1 iter_in=1000 dst_factor_in=1"
            f" pop_prev={tokens}\nfinish"
        ).cycles

    assert 32 * 32 < cycles(0) < 1300
    assert cycles(1) > 32 * 32 + 1000


def test_a_compiled_stream_is_rejected_without_its_tokens():
    target, args = machine("vta", small=True), (int8(40, 24), int8(24, 12))
    fast = eggfuse.optimize(lambda x, w: x.int() @ w.int(), args, target=target)
    (trace,) = fast.traces(*args)
    assert replays(target, trace)
    stripped = target.disassemble(trace["program"])
    for token in ("pop_prev", "pop_next", "push_prev", "push_next"):
        stripped = stripped.replace(f" {token}=1", "")
    with pytest.raises(ProgramError, match="token is missing"):
        replays(target, {**trace, "program": target.assemble(stripped)})
