.PHONY: check-text-accuracy

check-text-accuracy: $(READY) ## Measure the text schemes' divergence on SmolLM2 (downloads it)
	$(BIN)/python tests/text_accuracy.py $(ARGS)
