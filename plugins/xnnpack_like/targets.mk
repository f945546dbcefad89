.PHONY: bench-deployment

# It includes the peers that are installed in $(VENV). ONNX Runtime and OpenVINO need onnx and onnx-ir too.
bench-deployment: $(READY) ## load time, memory, new shapes and tokens a second
	$(BIN)/python benchmarks/deployment.py $(ARGS)
