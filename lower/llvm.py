"""Compiles loop IR to an object file or to assembly, with llvmlite."""

from collections.abc import Iterable
from typing import Any

import llvmlite.binding as llvm

from eggfuse.lower.ir import Function
from eggfuse.lower.llvm_text import module_text
from eggfuse.lower.machine import Machine


def object_code(functions: Iterable[Function], machine: Machine) -> bytes:
    module, emitter = _optimised(functions, machine)
    return bytes(emitter.emit_object(module))


def assembly(functions: Iterable[Function], machine: Machine) -> str:
    module, emitter = _optimised(functions, machine)
    return str(emitter.emit_assembly(module))


def _optimised(functions: Iterable[Function], machine: Machine) -> tuple[Any, Any]:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    emitter = llvm.Target.from_triple(machine.triple).create_target_machine(
        cpu=machine.cpu, features=machine.features, opt=2, reloc="pic", codemodel="small"
    )
    module = llvm.parse_assembly(module_text(functions, machine))
    module.data_layout = str(emitter.target_data)
    module.verify()
    # The builder has already shared, hoisted, unrolled and vectorised.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_aggressive_dce_pass()
    passes.run(module, llvm.create_pass_builder(emitter, llvm.create_pipeline_tuning_options()))
    return module, emitter
