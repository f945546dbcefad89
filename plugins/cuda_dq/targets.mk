.PHONY: gpu-check bench-rowwise demo-cut

# Needs an NVIDIA GPU, and a CUDA build of torch in the environment; it fails without them.
gpu-check: $(READY) ## cuda_dq's tests and benchmark on a real GPU
	DELEGATE_REAL_GPU=1 $(BIN)/pytest -q plugins/cuda_dq
	$(BIN)/python benchmarks/rowwise_gpu.py $(ARGS)

# Needs fbgemm-gpu-cpu in the environment.
bench-rowwise: $(READY) ## the rowwise codec beside FBGEMM
	$(BIN)/python benchmarks/rowwise_cpu.py $(ARGS)

demo-cut: $(INSTALLED) ## a recommender cut across two processes
	$(BIN)/python examples/cut_dlrm.py $(ARGS)
