.PHONY: test-tosa support-tosa check-tosa

TOSA_VENV := $(VENV)-tosa# Arm's tools pin numpy and flatbuffers

$(TOSA_VENV)/.ready: plugins/tosa/pyproject.toml $(TOSA_VENV)/.borrows
	$(@D)/bin/pip install --quiet --no-warn-conflicts -e 'plugins/tosa[vela]'
	@touch $@

test-tosa: $(TOSA_VENV)/.ready ## Run the tosa backend's tests, in an environment with Arm's tools
	$(TOSA_VENV)/bin/python -m pytest -q -n 2 plugins/tosa $(ARGS)

support-tosa: $(TOSA_VENV)/.ready
	$(TOSA_VENV)/bin/python -m delegate_sdk.cli verify tosa --table docs/support/tosa.md $(ARGS)

check-tosa: $(TOSA_VENV)/.ready ## Lower ResNet-50 and MobileNetV3 to TOSA, and compile them with Vela (downloads one)
	$(TOSA_VENV)/bin/python benchmarks/tosa_networks.py $(ARGS)
