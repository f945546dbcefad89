.PHONY: gpu-check bench-rowwise demo-cut

# Needs an NVIDIA GPU, and a CUDA build of torch in the environment; it fails without them.
gpu-check: $(READY)
	DELEGATE_REAL_GPU=1 $(BIN)/pytest -q plugins/cuda_dq
	$(BIN)/python benchmarks/rowwise_gpu.py $(ARGS)

# Needs fbgemm-gpu-cpu in the environment.
bench-rowwise: $(READY)
	$(BIN)/python benchmarks/rowwise_cpu.py $(ARGS)

demo-cut: $(READY)
	$(BIN)/python examples/cut_dlrm.py $(ARGS)
