"""The GPU side. It imports cuda-bindings only when a GPU is asked for, and never torch."""
