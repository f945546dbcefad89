.PHONY: bench-deployment

# It includes ONNX Runtime and OpenVINO if they and onnx are installed in $(VENV).
bench-deployment: $(READY) ## load time, memory, new shapes and tokens a second
	$(BIN)/python benchmarks/deployment.py $(ARGS)
