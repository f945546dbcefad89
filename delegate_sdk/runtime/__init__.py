"""Sessions, and the reference runtime. Nothing here imports torch."""
