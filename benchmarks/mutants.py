"""Breaks the built-in rules mechanically, and counts the wrong ones that `check_rule` catches.

A mutant is one edit to the source of a rule, its guard, or a function of its file that they call.
One that `check_rule` passes is compared with the rule that it came from, on other programs. Where
it claims something new it is given values, and then goes to the prover. `--show` prints them all.
"""

import argparse
import ast
import contextlib
import copy
import functools
import inspect
import itertools
import math
import sys
import time
import types
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Any, NamedTuple

from eggfuse.egraph.matching import matches_in
from eggfuse.rules import BUILTIN, rewrite
from eggfuse.rules.equation import UNSUITED, Equation, Rewrite
from eggfuse.testing import check_rule
from eggfuse.testing.instances import Instance, Instances
from eggfuse.testing.proofs.prove import prove_alone
from eggfuse.testing.rules import Check

_OTHER_OPERATOR: dict[type, type] = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add}
_OTHER_OPERATOR |= {ast.Div: ast.Mult, ast.FloorDiv: ast.Mult, ast.MatMult: ast.Mult}
_ORDERED = (ast.Sub, ast.Div, ast.FloorDiv, ast.MatMult)
_ARRANGING = ("mT", "T")
_MOST_NEW_CASES = 60
_EFFORT_PER_ATTEMPT = 50
_GOAL = 0.97
_COLUMNS = ("refuted", "missed", "proved", "same claims", "open", "never fires", "raises")


class Mutant(NamedTuple):
    rule: str
    kind: str
    line: int
    change: str
    build: Callable[[], Equation]


def edits(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """What one node can become, with the kind of each change."""
    changed: Any = copy.copy(node)
    if isinstance(node, ast.BinOp):
        if isinstance(node.op, _ORDERED):
            yield "swap operands", ast.BinOp(node.right, node.op, node.left)
        if type(node.op) in _OTHER_OPERATOR:
            other = _OTHER_OPERATOR[type(node.op)]()
            yield "change an operator", ast.BinOp(node.left, other, node.right)
    elif isinstance(node, ast.Call) and len(node.args) == 2:
        changed.args = node.args[::-1]
        yield "swap operands", changed
    elif isinstance(node, ast.Attribute) and node.attr in _ARRANGING:
        yield "change an operator", node.value
    elif isinstance(node, ast.Constant) and type(node.value) is int:
        yield "shift an axis", ast.Constant(node.value + 1)
    elif isinstance(node, ast.keyword) and node.arg == "when":
        yield "drop a guard", ast.keyword("when", ast.Constant(None))
    elif isinstance(node, ast.BoolOp):
        for place in range(len(node.values)):
            rest = node.values[:place] + node.values[place + 1 :]
            yield "drop a guard", ast.BoolOp(node.op, rest) if len(rest) > 1 else rest[0]
    elif isinstance(node, ast.If) and ast.unparse(node.body[-1]) == "return None":
        yield "drop a guard", ast.If(ast.Constant(False), node.body, node.orelse)
    elif isinstance(node, ast.IfExp) and ast.unparse(node.orelse) == "None":
        yield "drop a guard", node.body


def sites(tree: ast.Module, name: str) -> list[ast.AST]:
    """The nodes of a definition and of those that it uses, but not of its test examples."""
    definitions = {x.name: x for x in tree.body if isinstance(x, ast.FunctionDef | ast.ClassDef)}
    pending: list[ast.AST] = [definitions.pop(name)] if name in definitions else []
    found = []
    while pending:
        found.append(node := pending.pop())
        if isinstance(node, ast.Name) and node.id in definitions:
            pending.append(definitions.pop(node.id))
        for field, value in ast.iter_fields(node):
            if field not in ("annotation", "returns") and getattr(node, "arg", "") != "examples":
                children = value if isinstance(value, list) else [value]
                pending += [each for each in children if isinstance(each, ast.AST)]
    return found


def rebuilt(rule: Equation, module: Any, tree: ast.Module, old: ast.AST, new: ast.AST) -> Equation:
    """The rule, from its file run again with one node replaced."""
    changed = ast.fix_missing_locations(copy.deepcopy(tree, {id(old): copy.deepcopy(new)}))
    twin = types.ModuleType(module.__name__)
    refuse, rewrite._refuse_duplicate = rewrite._refuse_duplicate, lambda *_: None
    try:
        exec(compile(changed, module.__file__, "exec"), vars(twin))
    finally:
        rewrite._refuse_duplicate = refuse
    found: Equation = next(each for each in twin.RULES if each.name == rule.name)
    return found


def mutants(rule: Equation) -> Iterator[Mutant]:
    definition: Any = rule.sides if isinstance(rule, Rewrite) else type(rule)
    definition = getattr(rule, "infer", definition)
    module = sys.modules[definition.__module__]
    tree = ast.parse(inspect.getsource(module))
    for node in sites(tree, definition.__qualname__.partition(".")[0]):
        for kind, new in edits(node):
            before, after = (ast.unparse(x).partition("\n")[0][:70] for x in (node, new))
            build = functools.partial(rebuilt, rule, module, tree, node, new)
            yield Mutant(rule.name, kind, getattr(node, "lineno", 0), f"{before} -> {after}", build)


def verdict(check: Callable[[], object]) -> str:
    try:
        check()
    except AssertionError as error:
        if "was not tested" in str(error):
            return "never fires"
        return "refuted" if "is wrong" in str(error) or "equal to" in str(error) else "raises"
    except Exception:
        return "raises"
    return "passes"


def claims(rule: Equation, instance: Instance) -> set[tuple[object, ...]]:
    """Each equality that the rule states of this program, with its conditions."""
    matches = [x for roots in rule.spellings for x in matches_in(roots, instance.program)]
    with contextlib.suppress(*UNSUITED):
        return {
            (equality, *(each.tests for match in used for each in rule.conditions(match)))
            for equality, used in rule.derivations(matches, [])
        }
    return set()


def survivor(rule: Equation, mutant: Equation, attempts: int) -> str:
    """Only what the unbroken rule does not claim can be wrong, so all the values go to that."""
    check, new = Check(mutant, seed=1), list[Instance]()

    def search() -> None:
        instances = Instances(mutant, Random(1))
        found = instances.search(attempts, attempts * _EFFORT_PER_ATTEMPT)
        novel = (x for x in found if not claims(mutant, x) <= claims(rule, x))
        for instance in itertools.islice(novel, _MOST_NEW_CASES):
            new.append(instance)
            check.trial(instance, *check.flavours)

    outcome = verdict(search)
    if outcome != "passes":
        return "missed" if outcome == "refuted" else outcome
    if not new:
        return "same claims"
    proof = prove_alone(mutant, rank=2, cases=20, seed=1)
    if proof.counterexample:
        return "missed"
    # A proof over the reals says nothing of a condition.
    is_reconditioned = any({*x.equalities} <= {c[0] for c in claims(rule, x)} for x in new)
    return "proved" if proof and not is_reconditioned else "open"


def sampled(names: Sequence[str], per_rule: int, sample: int) -> Iterator[tuple[Equation, Mutant]]:
    """One of each rule in turn, in a drawn order, so that a run that is cut short is fair."""
    rules = [x for x in BUILTIN if isinstance(x, Equation) and x.name in (names or [x.name])]
    drawn = []
    for rule in Random(sample).sample(rules, len(rules)):
        possible, random = list(mutants(rule)), Random(rule.name + "+" * sample)
        drawn.append([(rule, x) for x in random.sample(possible, min(per_rule, len(possible)))])
    return (each for turn in itertools.zip_longest(*drawn) for each in turn if each)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-rule", type=int, default=3, help="how many of its mutants to draw")
    parser.add_argument("--attempts", type=int, default=3000, help="programs drawn for a survivor")
    parser.add_argument("--sample", type=int, default=0, help="another number draws others")
    parser.add_argument("--seconds", type=float, default=math.inf, help="of CPU, then it stops")
    parser.add_argument("--show", action="store_true", help="print every survivor")
    parser.add_argument("rules", nargs="*", help="by default, every built-in equation")
    options = parser.parse_args()
    counts: dict[str, Counter[str]] = {}
    seconds = []
    for rule, mutant in sampled(options.rules, options.per_rule, options.sample):
        if time.process_time() > options.seconds:
            break
        start = time.process_time()
        outcome = verdict(lambda mutant=mutant: check_rule(mutant.build()))
        seconds.append(time.process_time() - start)
        if is_survivor := outcome == "passes":
            outcome = survivor(rule, mutant.build(), options.attempts)
        counts.setdefault(mutant.kind, Counter())[outcome] += 1
        if outcome == "missed" or (options.show and is_survivor):
            print(f"{outcome}: {rule.name}, line {mutant.line}: {mutant.change}", flush=True)
    total = counts["all"] = sum(counts.values(), Counter())
    print(f"| Mutation | {' | '.join(_COLUMNS)} |\n|{'---|' * (1 + len(_COLUMNS))}")
    for kind, found in counts.items():
        print(f"| {kind} | {' | '.join(str(found[each]) for each in _COLUMNS)} |")
    caught = total["refuted"] / max(total["refuted"] + total["missed"], 1)
    middle = sorted(seconds)[len(seconds) // 2]
    print(
        f"Refuted {caught:.1%} of those known to be wrong; median {middle:.2f} s of CPU a mutant."
    )
    return 0 if caught >= _GOAL else 1


if __name__ == "__main__":
    sys.exit(main())
