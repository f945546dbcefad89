.PHONY: check-pretrained demo-text bench-lowering

# These two download models. Choose a backend with ARGS="--backend NAME", or none for the host.
check-pretrained: $(READY) ## Compare pretrained models with PyTorch (downloads them)
	$(BIN)/python tests/pretrained_models.py $(ARGS)

demo-text: $(INSTALLED) ## Generate text with a language model (downloads it)
	$(BIN)/python examples/generate.py $(ARGS)

bench-lowering: $(READY) ## Time the lowering of large graphs
	$(BIN)/python benchmarks/lowering_scale.py $(ARGS)
