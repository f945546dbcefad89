.PHONY: check-pretrained demo-text bench-lowering

# These two download models. Choose a backend with ARGS="--backend NAME", or none for the host.
check-pretrained: $(READY)
	$(BIN)/python tests/pretrained_models.py $(ARGS)

demo-text: $(READY)
	$(BIN)/python examples/generate.py $(ARGS)

bench-lowering: $(READY)
	$(BIN)/python benchmarks/lowering_scale.py $(ARGS)
