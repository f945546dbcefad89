.PHONY: install-bridge-executorch test-executorch check-executorch-suite check-executorch-cpp bench-executorch

EXECUTORCH_VENV := $(VENV)-executorch

# The core comes from this checkout if it is missing. Asking for the installed torch keeps pip from replacing it.
install-bridge-executorch:
	$(PYTHON) -m pip show --quiet delegate-sdk || $(PYTHON) -m pip install --quiet .
	$(PYTHON) -m pip install --quiet ./bridges/executorch $$($(PYTHON) -m pip list --format=freeze | grep '^torch==')
	$(PYTHON) -c 'import delegate_executorch; delegate_executorch.register()'

$(EXECUTORCH_VENV)/.ready: bridges/executorch/pyproject.toml $(EXECUTORCH_VENV)/.borrows
	$(@D)/bin/pip install --quiet -e bridges/executorch executorch==1.4.1 'setuptools>=77'
	@touch $@

test-executorch: $(EXECUTORCH_VENV)/.ready ## Run the ExecuTorch bridge's tests, in an environment with ExecuTorch
	$(EXECUTORCH_VENV)/bin/python -m pytest -q bridges/executorch/tests $(ARGS)

check-executorch-suite: $(EXECUTORCH_VENV)/.ready ## Run ExecuTorch's operator tests through our partitioner and XNNPACK's
	$(EXECUTORCH_VENV)/bin/python bridges/executorch/operator_suite.py $(ARGS)

# That wheel has a C++ runtime that needs no torch, and its package file needs a new CMake.
$(EXECUTORCH_VENV)/cpp: | $(EXECUTORCH_VENV)/.ready
	$(@D)/bin/pip install --quiet 'cmake>=3.28'
	$(@D)/bin/pip install --quiet --no-deps --target $@ executorch==1.6.0

check-executorch-cpp: $(EXECUTORCH_VENV)/cpp ## Build a C++ program with the bridge and ExecuTorch 1.6, and run a model
	EXECUTORCH_CPP="$(abspath $<)/executorch" $(EXECUTORCH_VENV)/bin/python -m pytest -q bridges/executorch/tests -k no_python

bench-executorch: $(EXECUTORCH_VENV)/.ready ## Time ResNet-50 and MiniLM alone, inside ExecuTorch and on XNNPACK (downloads them)
	$(EXECUTORCH_VENV)/bin/python benchmarks/executorch_bridge.py $(ARGS)
