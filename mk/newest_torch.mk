.PHONY: test-newest-torch

# What rests on torch's own code: export, its decompositions and symbolic sizes, torchao's quantizers, and torch.compile.
TORCH_TESTS = $(addprefix tests/models/test_,$(addsuffix .py,ordinary_models patterns dynamic_shapes size_one data_sizes \
	control_flow state_and_calls hidden_views objects quantize foreign_quantizers quantize_text)) \
	tests/ops/test_core_aten.py tests/text/test_text_export.py tests/tools/test_torch_compile.py

# The range in pyproject.toml is what passes this. For another release: make test-torch-2.15.0
test-newest-torch: test-torch-newest ## Run the front end's tests on the newest torch and torchao (downloads gigabytes)

test-torch-%: $(VENV)-torch-%/.borrows
	$(<D)/bin/pip install --quiet --no-warn-conflicts --no-compile --upgrade torch$(if $(filter-out newest,$*),==$*) torchao
	@$(<D)/bin/pip list --format=freeze | grep -E '^torch(ao)?=='
	$(<D)/bin/python -m pytest -q $(or $(ARGS),$(TORCH_TESTS))
