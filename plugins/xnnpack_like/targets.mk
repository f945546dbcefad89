.PHONY: bench-deployment

# It includes ONNX Runtime and OpenVINO if they and onnx are installed in $(VENV).
bench-deployment: $(READY)
	$(BIN)/python benchmarks/deployment.py $(ARGS)
