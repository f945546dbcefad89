.PHONY: bench-deployment bench-text

# It includes the peers that are installed in $(VENV). ONNX Runtime and OpenVINO need onnx too.
bench-deployment: $(READY) ## Time loading, new shapes and a C process's start
	$(BIN)/python benchmarks/deployment.py $(ARGS)

bench-text: $(READY) ## Time a chat model against this machine's bandwidth and peak (downloads it)
	$(BIN)/python benchmarks/text.py $(ARGS)
