"""Proves rules: for all sizes with z3, or else case by case in a finite field."""

from eggfuse.testing.proofs.prove import Proof, prove_rule

__all__ = ["Proof", "prove_rule"]
