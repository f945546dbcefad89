.PHONY: bench-nnpi

# Measures ranking_mlp, and redraws the simulated timeline in docs/ with the measured figure beside it.
bench-nnpi: $(READY)
	$(BIN)/python benchmarks/nnpi_like.py --figures docs/figures $(ARGS)
