.PHONY: install-bridge-onnxruntime test-onnxruntime dist-onnxruntime bench-onnxruntime

# ONNX Runtime's wheel has no headers. Give their folder in ONNXRUNTIME_INCLUDE, or these are fetched.
ORT_PREFIX := .tools/onnxruntime-1.24.2
ORT_FETCHED := $(if $(ONNXRUNTIME_INCLUDE),,$(ORT_PREFIX)/.ready)
ORT_HEADERS := ONNXRUNTIME_INCLUDE="$(abspath $(or $(ONNXRUNTIME_INCLUDE),$(ORT_PREFIX)/include/onnxruntime/core/session))"
ORT_VENV := $(VENV)-onnxruntime

$(ORT_PREFIX)/.ready:
	@command -v micromamba >/dev/null || { echo "Install micromamba, or set ONNXRUNTIME_INCLUDE to ONNX Runtime's headers"; exit 1; }
	rm -rf $(@D)
	micromamba create --quiet --yes --no-deps --prefix "$(CURDIR)/$(@D)" --override-channels --channel conda-forge \
		"onnxruntime-cpp=1.24.2=*_cpu"
	@touch $@

install-bridge-onnxruntime: $(ORT_FETCHED) ## Install the ONNX Runtime bridge and its host into the active environment
	$(ORT_HEADERS) $(PYTHON) -m pip install --quiet ./bridges/onnxruntime

$(ORT_VENV)/.ready: $(call native,bridges/onnxruntime runtime) $(ORT_FETCHED) $(ORT_VENV)/.borrows
	$(ORT_HEADERS) $(@D)/bin/python -m pip install --quiet -e bridges/onnxruntime
	@touch $@

test-onnxruntime: $(ORT_VENV)/.ready ## Build the ONNX Runtime bridge, and test it in an environment of its own
	$(ORT_HEADERS) $(ORT_VENV)/bin/python -m pytest -q bridges/onnxruntime $(ARGS)

dist-onnxruntime: dist $(ORT_FETCHED) ## Build dist/ with the ONNX Runtime bridge too, which needs its host's headers
	$(ORT_HEADERS) DELEGATE_RUNTIME="$(CURDIR)/runtime" $(BUILD_DIST) bridges/onnxruntime && $(REPAIR_DIST)

bench-onnxruntime: $(ORT_VENV)/.ready ## Time models inside ONNX Runtime, beside our runtime alone (downloads two)
	$(ORT_VENV)/bin/python benchmarks/onnxruntime_bridge.py $(ARGS)
