"""Rewrites: the engine, and the rules that any backend may use."""

from delegate_sdk.passes.cleanup import constant_folder, merge_duplicates
from delegate_sdk.passes.engine import Replacement, Rule, rewrite, rule

__all__ = ["Replacement", "Rule", "constant_folder", "merge_duplicates", "rewrite", "rule"]
