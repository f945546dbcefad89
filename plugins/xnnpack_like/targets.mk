.PHONY: bench-deployment bench-special-layers bench-text

# It includes the peers that are installed in $(VENV). ONNX Runtime and OpenVINO need onnx too.
bench-deployment: $(READY) ## Time loading, new shapes and a C process's start
	$(BIN)/python benchmarks/deployment.py $(ARGS)

# The LSTM's peer needs onnx and onnxruntime. fbgemm-gpu-cpu joins the bags' peers if it is installed.
bench-special-layers: $(READY) ## Time an LSTM against ONNX Runtime, and embedding bags against PyTorch and FBGEMM
	$(BIN)/python benchmarks/special_layers.py $(ARGS)

bench-text: $(READY) ## Time a chat model against this machine's bandwidth and peak (downloads it)
	$(BIN)/python benchmarks/text.py $(ARGS)
