"""What a user can choose when lowering."""

from dataclasses import dataclass


@dataclass(repr=False, eq=False)
class Options:
    """For `lower`."""

    winograd: bool = True  # fewer multiplications, for more memory and, in float, more rounding
    bfloat16_products: bool = False  # rounds float32 layers' inputs and weights, on a CPU that is then faster
