.PHONY: check-pretrained demo-text bench-lowering

# These two download models. Choose a backend with ARGS="--backend NAME". For demo-text, ARGS are flags of `delegate lower`.
check-pretrained: $(READY) ## Compare pretrained models with PyTorch (downloads them)
	PYTHONPATH=tests $(BIN)/python tests/pretrained/pretrained_models.py $(ARGS)

demo-text: $(INSTALLED) ## Generate text with a language model (downloads it)
	@mkdir -p build
	$(BIN)/delegate lower hf:HuggingFaceTB/SmolLM2-135M-Instruct -o build/smollm2.dlg $(or $(ARGS),-b xnnpack_like --quantize text_int4)
	$(BIN)/delegate generate build/smollm2.dlg "Why is the sky blue?"

bench-lowering: $(READY) ## Time the lowering of large graphs
	$(BIN)/python benchmarks/lowering_scale.py $(ARGS)
