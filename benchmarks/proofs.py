"""Gives `prove_rule` mutants of the built-in rules, and fails if it proves a wrong one.

The prover goes first, without `check_rule`. A mutant that it proves is given to `check_rule`, as
`prove_rule` would, and then to the long search by which `make mutants` finds what that has missed.
"""

import argparse
import math
import sys
import time
import traceback
from collections import Counter

from benchmarks.mutants import Mutant, sampled, survivor, verdict
from eggfuse.rules.equation import Equation
from eggfuse.testing import check_rule
from eggfuse.testing.proofs.prove import prove_alone

_WRONG = "wrong, and proved"
_BY_TESTS = "rejected only by check_rule"


def outcome_of(rule: Equation, mutant: Mutant, cases: int, attempts: int) -> str:
    try:
        changed = mutant.build()
        proof = prove_alone(changed, rank=4, cases=cases)
    except Exception as error:
        print(f"  {type(error).__name__} in {traceback.extract_tb(error.__traceback__)[-1].name}")
        return "raises"
    if not proof:
        return "refuted" if proof.counterexample else "neither proved nor refuted"
    if verdict(lambda: check_rule(changed)) != "passes":
        return _BY_TESTS
    return _WRONG if survivor(rule, changed, attempts) == "missed" else "proved, and no fault found"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-rule", type=int, default=3, help="how many of its mutants to draw")
    parser.add_argument("--attempts", type=int, default=1500, help="programs drawn for a survivor")
    parser.add_argument("--sample", type=int, default=0, help="another number draws others")
    parser.add_argument("--cases", type=int, default=100, help="as for prove_rule")
    parser.add_argument("--seconds", type=float, default=math.inf, help="of CPU, then it stops")
    parser.add_argument("rules", nargs="*", help="by default, every built-in equation")
    options = parser.parse_args()
    counts = Counter[str]()
    for rule, mutant in sampled(options.rules, options.per_rule, options.sample):
        if time.process_time() > options.seconds:
            break
        start = time.process_time()
        counts[outcome := outcome_of(rule, mutant, options.cases, options.attempts)] += 1
        where = f"{rule.name}, line {mutant.line}: {mutant.change}"
        print(f"{outcome} ({time.process_time() - start:.0f} s): {where}", flush=True)
    print("| Outcome | Mutants |\n|---|---|")
    for outcome, count in counts.most_common():
        print(f"| {outcome} | {count} |")
    return 1 if counts[_WRONG] else 0


if __name__ == "__main__":
    sys.exit(main())
