PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ALL_PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
PLUGINS := $(filter-out plugins/tosa,$(ALL_PLUGINS))# it has an environment of its own
BRIDGES := $(patsubst %/pyproject.toml,%,$(wildcard bridges/*/pyproject.toml))
# Enough to run the examples; and that with the tools for tests and lint.
INSTALLED := $(VENV)/.core $(PLUGINS:plugins/%=$(VENV)/.plugin-%)
READY := $(INSTALLED) $(VENV)/.tools

.DEFAULT_GOAL := help
.DELETE_ON_ERROR:
.NOTPARALLEL: # two pips must not write to one environment
.PHONY: help test demo setup lint format generate check-generated

help: ## List these targets; most take ARGS="..."
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-17s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

# make demo ARGS="photo.jpg --model path/to/resnet-50"
demo: $(INSTALLED) ## Quantize, lower and run an image classifier (downloads the model)
	$(BIN)/python examples/classify.py $(ARGS)

test: $(READY) ## Run the tests
	$(BIN)/pytest -q -n 2 --ignore plugins/tosa $(ARGS)
	$(if $(ARGS),,$(MAKE) test-tosa)
	@$(if $(ARGS),,echo 'Not run here: make test-bridges test-newest-python test-newest-torch tutorial check-install')

setup: $(READY) ## Make the development environment, which other targets do as needed

$(VENV)/.examples: requirements-examples.txt
	@CC="$(CC)" sh mk/prerequisites.sh $(PYTHON)
	$(PYTHON) -m venv $(VENV)
	@echo "Installing torch and compiling the backends takes several minutes, once."
	$(BIN)/pip install --quiet -r $<
	@touch $@

$(VENV)/.tools: requirements-dev.txt $(wildcard plugins/*/requirements-dev.txt) | $(VENV)/.examples
	$(BIN)/pip install --quiet $(addprefix -r ,$^)
	@touch $@

# Only in CI, since a newer compiler's warning must not stop a user's install. Flags of this name add to Python's own.
WARNINGS := -Wall -Wextra -Wno-unused-parameter -Wno-missing-field-initializers -Werror
$(INSTALLED) dist check-install: private export CPPFLAGS += $(if $(CI),$(WARNINGS))

# A package is rebuilt only when its own native code or packaging changes.
native = $(shell find $(1) \( -name build -o -name tests \) -prune -o \
	\( -name '*.[ch]' -o -name setup.py -o -name flags.txt -o -name pyproject.toml \) -print)

# The core's __init__.py holds the version, which the plugins ask for.
$(VENV)/.core: pyproject.toml setup.py delegate_sdk/__init__.py $(call native,runtime) $(VENV)/.examples
	$(BIN)/pip install --quiet -e '.[torch]'
	@touch $@

$(foreach plugin,$(PLUGINS),$(eval $(VENV)/.plugin-$(notdir $(plugin)): $(call native,$(plugin))))

$(VENV)/.plugin-%: | $(VENV)/.core
	$(BIN)/pip install --quiet -e plugins/$*
	@touch $@

# Another version formats a little differently.
CLANG_FORMAT ?= clang-format-19
C_SOURCES = $(shell git ls-files '*.[ch]' '*.cpp' '*.cu' ':!*_generated.h' ':!tests/c/released')

lint: $(READY) ## Check style, types and the import layers
	@$(CLANG_FORMAT) --dry-run --Werror $(C_SOURCES)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy delegate_sdk $(foreach part,$(ALL_PLUGINS) $(BRIDGES),$(part)/delegate_$(notdir $(part)))
	$(BIN)/lint-imports --no-cache

format: $(READY) ## Format Python and C, and fix what ruff can
	@$(CLANG_FORMAT) -i $(C_SOURCES)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Not from the environment, where OUT often means something else.
OUT := .
XNNPACK_LIKE := plugins/xnnpack_like
generate: $(VENV)/.core ## Write the C accessors for the FlatBuffers schemas, and copy the backend header
	@mkdir -p $(OUT)/runtime/src $(OUT)/$(XNNPACK_LIKE)/native
	$(BIN)/python mk/c_accessors.py --layouts $(wildcard delegate_sdk/format/schema/*.fbs) > $(OUT)/runtime/src/schema_generated.h
	$(BIN)/python mk/c_accessors.py $(sort $(wildcard $(XNNPACK_LIKE)/delegate_xnnpack_like/*.fbs)) > $(OUT)/$(XNNPACK_LIKE)/native/operators_generated.h
	cp runtime/include/delegate_backend.h $(OUT)/$(XNNPACK_LIKE)/native/

check-generated: ## Check that those are current
	@rm -rf build/generated && $(MAKE) --silent generate OUT=build/generated
	@cd build/generated && for file in $$(find . -type f); do \
		cmp "$$file" "$(CURDIR)/$$file" || { echo "$$file is stale; run make generate"; exit 1; }; done

include $(wildcard mk/*.mk plugins/*/targets.mk bridges/*/targets.mk)
