"""Recurrent layers, embedding bags and mixtures of experts."""

from delegate_xnnpack_like.lowerings import bags, experts, recurrent  # noqa: F401  (each adds its rules)
