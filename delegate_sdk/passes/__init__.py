"""Rewrites: the engine, and the rules and passes that any backend may use."""

from delegate_sdk.passes.cleanup import constant_folder, merge_duplicates
from delegate_sdk.passes.conversions import PRECISION_RULES
from delegate_sdk.passes.cost import CostModel
from delegate_sdk.passes.engine import Replacement, Rule, rewrite, rule
from delegate_sdk.passes.parallel import SplitPolicy, parallelize
from delegate_sdk.passes.simplify import EXACT_RULES

__all__ = [
    "EXACT_RULES",
    "PRECISION_RULES",
    "CostModel",
    "Replacement",
    "Rule",
    "SplitPolicy",
    "constant_folder",
    "merge_duplicates",
    "parallelize",
    "rewrite",
    "rule",
]
