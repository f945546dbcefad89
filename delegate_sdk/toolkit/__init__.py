"""The work that every integer chip's backend would repeat. Each part can be used alone; see docs/integer.md."""

from delegate_sdk.toolkit.clamps import claim_with_clamp, clamp_range
from delegate_sdk.toolkit.exact import check_integer, exact_kernel, golden_vectors
from delegate_sdk.toolkit.fixed_point import AddScales, FixedScale, add_scales, integer_bias, result_scale
from delegate_sdk.toolkit.layout import channels_last, core_nodes
from delegate_sdk.toolkit.memory import MemoryPlan, plan_memory
from delegate_sdk.toolkit.pooling import Pooling, pooling_of
from delegate_sdk.toolkit.sizes import size_bounds, size_tree
from delegate_sdk.toolkit.tables import lookup_table

__all__ = [
    "AddScales",
    "FixedScale",
    "MemoryPlan",
    "Pooling",
    "add_scales",
    "channels_last",
    "check_integer",
    "claim_with_clamp",
    "clamp_range",
    "core_nodes",
    "exact_kernel",
    "golden_vectors",
    "integer_bias",
    "lookup_table",
    "plan_memory",
    "pooling_of",
    "result_scale",
    "size_bounds",
    "size_tree",
]
