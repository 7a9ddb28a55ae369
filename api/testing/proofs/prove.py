"""`prove_rule`: proves a rule, refutes it, or says why it could do neither."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from eggfuse.egraph.term import Role, Term, flat, subterms
from eggfuse.rules import BUILTIN
from eggfuse.rules.equation import Equation, Rewrite
from eggfuse.rules.rule import Rule, each_rule, unknown_rule
from eggfuse.rules.variables import Sort
from eggfuse.runtime import dims
from eggfuse.runtime.errors import OptionError, RuleError
from eggfuse.testing.instances import Instance, Instances
from eggfuse.testing.proofs import counterexamples, field
from eggfuse.testing.proofs.all_sizes import AllSizes, Reach
from eggfuse.testing.proofs.cases import Cases, Shown
from eggfuse.testing.proofs.counterexamples import Refuted
from eggfuse.testing.proofs.elements import leaves_of
from eggfuse.testing.proofs.formulas import OutOfReach
from eggfuse.testing.proofs.left_sides import Kinds, LooksInside, operators_of
from eggfuse.testing.proofs.one_path import Unproved
from eggfuse.testing.proofs.solver import Solver
from eggfuse.testing.rules import check_rule

_HIGHEST_RANK = 8
_KINDS = {Sort.INT: int, Sort.FLOAT: float, Sort.BOOL: bool, Sort.TUPLE: tuple}
_REPRODUCE = " To reproduce:\n\n"


@dataclass(frozen=True)
class Proof:
    """What `prove_rule` found. It is true if the rule was proved, and prints as its `statement`."""

    proved: bool
    statement: str  # exactly what was shown
    counterexample: str | None = None  # PyTorch code, which ends in an assertion that fails
    reason: str | None = None  # why it is not proved
    rank: int | None = None  # up to which it holds for all sizes; None if only in those below
    cases: tuple[str, ...] = ()  # left sides for which it holds at just their shapes
    over_reals: bool = False  # rather than bit for bit
    forms: tuple[str, ...] = ()  # left sides for which it holds at any sizes

    def __bool__(self) -> bool:
        return self.proved

    def __str__(self) -> str:
        return self.statement + (_REPRODUCE + self.counterexample if self.counterexample else "")


def prove_rule(rule: Rule | str, *, rank: int = 4, cases: int = 100, seed: int = 0) -> Proof:
    """Proves that a rule's sides are equal, or finds values on which they are not.

    A rule that `check_rule` refutes is not proved, whatever holds of it over the reals.

    Args:
        rule: A rule, a built-in rule's name, or a family, which is proved if all its rules are.
        rank: The highest rank at which to prove it for all sizes. The statement says which was
            reached: a rule with many operands or attributes gets a lower one.
        cases: How many cases to draw, for `check_rule` and for a proof case by case.
        seed: The same seed gives the same result.
    """
    if type(rank) is not int or not 0 <= rank <= _HIGHEST_RANK:
        raise OptionError(f"rank must be a whole number from 0 to {_HIGHEST_RANK}, not {rank!r}")
    if type(cases) is not int or cases < 1:
        raise OptionError(f"cases must be a positive whole number, not {cases!r}")
    if isinstance(rule, str):
        known = {each.name: each for each in BUILTIN}
        if rule not in known:
            raise unknown_rule("rule", rule, known)
        rule = known[rule]
    proofs = [_proof(each, rank, cases, seed) for each in each_rule(rule)]
    if not proofs:
        raise OptionError("There is no rule to prove")
    return _together(proofs)


def _together(proofs: Sequence[Proof]) -> Proof:
    """The weakest of what they show."""
    if failed := [each for each in proofs if not each.proved]:
        return next((each for each in failed if each.counterexample), failed[0])
    ranks = [each.rank for each in proofs if each.rank is not None]
    return Proof(
        proved=True,
        statement="\n".join(each.statement for each in proofs),
        rank=min(ranks) if len(ranks) == len(proofs) else None,
        cases=tuple(case for each in proofs for case in each.cases),
        forms=tuple(form for each in proofs for form in each.forms),
        over_reals=any(each.over_reals for each in proofs),
    )


def _proof(rule: Rule, rank: int, cases: int, seed: int) -> Proof:
    if not isinstance(rule, Equation):
        return _untold(rule.name, "it says where values live, and is no equation")
    untested = None
    try:
        check_rule(rule, cases=cases, seed=seed)
    except AssertionError as error:
        reason, _, code = str(error).partition(_REPRODUCE)
        if code:
            return Proof(False, reason, code, reason)
        untested = reason
    found = prove_alone(rule, rank=rank, cases=cases, seed=seed)
    # Bit for bit and at all sizes, a proof leaves nothing to test. Unless the rule itself raised.
    is_whole = found.rank is not None and not found.over_reals
    if found.proved and untested and not (is_whole and "was not tested" in untested):
        return _untold(rule.name, f"check_rule did not pass it. {untested.rstrip('.')}")
    return found


def prove_alone(rule: Equation, *, rank: int, cases: int, seed: int = 0) -> Proof:
    """With no help from `check_rule`."""
    names = (rule.name, f"{rule.name}, from right to left,")
    ways = zip(rule.directions, names, strict=False)
    return _together([_one_way(*each, rank, cases, seed) for each in ways])


def _one_way(rule: Equation, name: str, rank: int, cases: int, seed: int) -> Proof:
    instances = Instances(rule, Random(seed))

    @functools.cache
    def drawn() -> list[Instance]:
        found = instances.varied(cases)
        return [each for each in found if all(x.type.is_static for x in each.terms)][:cases]

    suspects: Sequence[Sequence[Term]] = ()
    try:
        if isinstance(rule, Rewrite):
            try:
                reach = AllSizes(rule, _kinds(rule, drawn), Solver()).prove(rank, cases)
                return _for_all_sizes(rule, name, reach)
            except OutOfReach as error:
                if not isinstance(error, LooksInside) and not _reduces(rule):
                    raise
                suspects = error.suspects if isinstance(error, Unproved) else ()
        shown = Cases(rule, Solver(), seed, cases).prove(drawn(), suspects)
        if shown.cases and instances.coincidence:
            left, right = instances.coincidence
            raise OutOfReach(
                f"its right side is {right.type} where its left is {left.type}, for"
                f" {counterexamples.described([left])}. So it fires only where lengths happen to"
                " agree, and fixed shapes are no evidence. If it is right, let a guard say where"
            )
        return _case_by_case(name, shown)
    except Refuted as error:
        reason = f"Rule {name} is wrong under numerics={rule.numerics.name!r}: {error}."
        return Proof(False, reason, error.code, reason)
    except (OutOfReach, RuleError) as error:
        return _untold(name, str(error))
    finally:
        for each in vars(dims).values():  # no traced number may reach a later compile
            getattr(each, "cache_clear", int)()


def _reduces(rule: Rewrite) -> bool:
    """Index and elementwise rules are proved for all sizes, or not at all."""
    operators = (op for node in subterms(flat(rule.spellings)) for op in operators_of(node))
    return any(Role.REDUCTION <= op.role <= Role.WHOLE for op in operators)


def _kinds(rule: Rewrite, drawn: Callable[[], Sequence[Instance]]) -> Kinds:
    """An attribute variable that has no annotation is known by what matches bind it to."""
    kinds: dict[str, Sequence[type]] = {}
    for name, variable in rule.variables.items():
        if variable.sort in _KINDS:
            kinds[name] = [_KINDS[variable.sort]]
        elif variable.is_attribute:
            bindings = (rule.bindings(match) for each in drawn() for match in each.matches)
            seen = {type(each[name]) for each in bindings if each}
            seen |= {int, tuple} if not seen or seen & {int, tuple} else set()
            kinds[name] = sorted(seen, key=str)
    return kinds


def _untold(name: str, why: str) -> Proof:
    return Proof(False, f"Rule {name} is neither proved nor refuted: {why}.", reason=why)


def _sense(over_reals: bool, reduces: bool) -> str:
    if over_reals:
        return (
            "for all values, with floats taken as real numbers and no divisor zero (rounding,"
            " overflow and NaN were only tested)"
        )
    return "for all values, bit for bit" + " but for the order of a reduction's terms" * reduces


def _for_all_sizes(rule: Rewrite, name: str, reach: Reach) -> Proof:
    ranks = f"in every dtype at each rank up to {reach.rank}"
    if reach.usual_rank > reach.rank:
        usual = " and ".join(dict.fromkeys(map(str, reach.usual.values())))
        ranks += f", and in {usual} up to rank {reach.usual_rank}"
    has_attributes = any(each.sort is not Sort.TENSOR for each in rule.variables.values())
    statement = (
        f"Rule {name} holds {_sense(reach.over_reals, reach.reduces)}, for all sizes"
        f"{' and attributes' * has_attributes}, {ranks}. Operands that meet in an operator have one"
        f" dtype. Each of the {reach.paths} paths on which it fires was proved."
    )
    return Proof(True, statement, rank=reach.rank, over_reals=reach.over_reals)


def _case_by_case(name: str, shown: Shown) -> Proof:
    scopes = []
    if shown.forms:
        scopes.append(
            f"for all sizes, strides and paddings in {len(shown.forms)} forms, which `forms` lists"
            " (each keeps its operators, ranks, dtypes and literals, and the axes that it works on"
            " or merges)"
        )
    if shown.cases:
        leaves = [leaf for case in shown.cases for leaf in leaves_of(case)]
        rank = max((x.ndim for x in leaves), default=0)
        longest = max((dims.example(n) for x in leaves for n in x.shape), default=1)
        scopes.append(
            f"in {len(shown.cases)} cases of fixed shapes, dtypes and attributes, which `cases`"
            f" lists (ranks up to {rank}, sizes up to {longest})"
        )
    statement = (
        f"Rule {name} holds {_sense(shown.over_reals, True)}, {', and '.join(scopes)}. Nothing is"
        " shown of other cases."
    )
    if shown.drawn:
        statement += f" In {shown.drawn} cases, the indices that pick elements had drawn values."
    if shown.cases:
        statement += (
            f" Fixed shapes are proved by exact tests in a finite field, or else by z3: a case that"
            f" is false passes with a chance of at most {field.CHANCE:g}."
        )
    forms, cases = (tuple(map(counterexamples.described, x)) for x in (shown.forms, shown.cases))
    return Proof(True, statement, forms=forms, cases=cases, over_reals=shown.over_reals)
