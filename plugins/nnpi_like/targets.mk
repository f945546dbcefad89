.PHONY: bench-nnpi

# Measures ranking_mlp, and redraws the simulated timeline in docs/ with the measured figure beside it.
bench-nnpi: $(READY) ## nnpi_like on one and two threads, beside PyTorch
	$(BIN)/python benchmarks/nnpi_like.py --figures docs/figures $(ARGS)
