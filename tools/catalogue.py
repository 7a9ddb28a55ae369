"""Writes the catalogue of built-in rules in docs/catalogue.md."""

from collections.abc import Callable, Sized
from pathlib import Path

from eggfuse.egraph.patterns import spell_pattern
from eggfuse.rules import BUILTIN, Rule
from eggfuse.rules.equation import Equation
from eggfuse.rules.inference import Inference
from eggfuse.testing.proofs.prove import prove_alone

PAGE = Path(__file__).parent.parent / "docs" / "catalogue.md"
MARK = "<!-- The rest is written by `make catalogue`. -->"


def evidence(rule: Rule) -> str:
    proof = prove_alone(rule, rank=2, cases=10) if isinstance(rule, Equation) else None
    if proof is not None and proof.counterexample:
        raise AssertionError(str(proof))
    if not proof:
        return "only tested"
    scopes = ["for all sizes"] * (proof.rank is not None)
    scopes += [f"in {_counted(proof.forms, 'form')} at all sizes"] * bool(proof.forms)
    scopes += [f"in {_counted(proof.cases, 'case')} of fixed shapes"] * bool(proof.cases)
    return f"proved {' and '.join(scopes)}{', over the reals' * proof.over_reals}"


def _counted(things: Sized, noun: str) -> str:
    return f"{len(things)} {noun}{'s' * (len(things) != 1)}"


def catalogue(evidence: Callable[[Rule], str]) -> str:
    lines = []
    for family in dict.fromkeys(rule.family for rule in BUILTIN):
        lines += [
            "",
            f"## `{family}`",
            "",
            "| Rule | Numerics | Proof | Looks for | What it says |",
        ]
        lines.append("|---|---|---|---|---|")
        for rule in BUILTIN:
            if rule.family == family:
                patterns = rule.patterns if isinstance(rule, Equation) else ()
                wanted = ", ".join(f"`{spell_pattern(each)}`" for each in patterns)
                wanted = wanted.strip("`") if isinstance(rule, Inference) else wanted
                summary = " ".join(rule.doc.partition("\n\n")[0].split()).replace("|", r"\|")
                cells = f"`{rule.name}`", rule.numerics.name, evidence(rule), wanted, summary
                lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def page(evidence: Callable[[Rule], str]) -> str:
    return f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n{catalogue(evidence)}\n"


if __name__ == "__main__":
    PAGE.write_text(page(evidence))
