.PHONY: check-text-accuracy bench-static-accuracy

check-text-accuracy: $(READY) ## Measure the text schemes' divergence on SmolLM2 (downloads it)
	$(BIN)/python tests/pretrained/text_accuracy.py $(ARGS)

bench-static-accuracy: $(READY) ## Measure static int8 beside ONNX Runtime's quantizer and NNCF (downloads 3 models)
	$(BIN)/pip install --quiet onnx onnxruntime nncf
	$(BIN)/python benchmarks/static_accuracy.py $(ARGS)
