.PHONY: bench bench-latency bench-chat bench-chart

PEERS_VENV := $(VENV)-peers

bench: ## Measure the latency and text figures of docs/performance.md (long; downloads three models)
	$(MAKE) --keep-going bench-latency bench-chat bench-text ARGS=

# Asking for the examples' torch keeps pip from replacing it. OpenVINO and NNCF work without their telemetry.
$(PEERS_VENV)/.latency: requirements-examples.txt $(PEERS_VENV)/.borrows
	$(@D)/bin/pip install --quiet -r $< executorch==1.4.1 onnx==1.24.0 onnxruntime==1.32.0 openvino==2026.5.1 nncf==3.4.0
	$(@D)/bin/pip uninstall --quiet --yes openvino-telemetry
	@touch $@

# Not from pip's cache, whose build may be for another CPU.
$(PEERS_VENV)/.chat: $(PEERS_VENV)/.borrows
	@echo "Compiling llama.cpp for this CPU takes about ten minutes, once."
	CMAKE_ARGS=-DLLAVA_BUILD=OFF $(@D)/bin/pip install --quiet --no-cache-dir llama-cpp-python==0.3.36 gguf==0.19.0
	@touch $@

# make bench-latency ARGS="main unet:static --threads 1 --runs 1"
bench-latency: $(READY) $(PEERS_VENV)/.latency ## Time models beside ExecuTorch, ONNX Runtime and OpenVINO (downloads two)
	$(PEERS_VENV)/bin/python benchmarks/latency.py $(ARGS)

bench-chat: $(READY) $(PEERS_VENV)/.chat ## Time a chat model beside llama.cpp (compiles it, and downloads the model)
	$(PEERS_VENV)/bin/python benchmarks/chat.py $(ARGS)

bench-chart: ## Draw docs/latency.svg from the last bench-latency
	$(PYTHON) benchmarks/chart.py $(ARGS)
