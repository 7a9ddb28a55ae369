"""Writes the catalogue of built-in rules in docs/catalogue.md."""

from pathlib import Path

from eggfuse.egraph.patterns import spell_pattern
from eggfuse.rules import BUILTIN
from eggfuse.rules.equation import Equation
from eggfuse.rules.inference import Inference

PAGE = Path(__file__).parent.parent / "docs" / "catalogue.md"
MARK = "<!-- The rest is written by `make catalogue`. -->"


def catalogue() -> str:
    lines = []
    for family in dict.fromkeys(rule.family for rule in BUILTIN):
        lines += ["", f"## `{family}`", "", "| Rule | Numerics | Looks for | What it says |"]
        lines.append("|---|---|---|---|")
        for rule in BUILTIN:
            if rule.family == family:
                patterns = rule.patterns if isinstance(rule, Equation) else ()
                wanted = ", ".join(f"`{spell_pattern(each)}`" for each in patterns)
                wanted = wanted.strip("`") if isinstance(rule, Inference) else wanted
                summary = " ".join(rule.doc.partition("\n\n")[0].split()).replace("|", r"\|")
                lines.append(f"| `{rule.name}` | {rule.numerics.name} | {wanted} | {summary} |")
    return "\n".join(lines)


def page() -> str:
    return f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n{catalogue()}\n"


if __name__ == "__main__":
    PAGE.write_text(page())
