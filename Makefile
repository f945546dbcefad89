PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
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
	$(BIN)/pytest -q -n 2 $(ARGS)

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

$(VENV)/.core: pyproject.toml $(VENV)/.examples
	$(BIN)/pip install --quiet -e '.[torch]'
	@touch $@

# A plugin is rebuilt only when its own native code or packaging changes.
native = $(shell find $(1) \( -name build -o -name tests \) -prune -o \
	\( -name '*.[ch]' -o -name setup.py -o -name flags.py -o -name pyproject.toml \) -print)
$(foreach plugin,$(PLUGINS),$(eval $(VENV)/.plugin-$(notdir $(plugin)): $(call native,$(plugin))))

$(VENV)/.plugin-%: | $(VENV)/.core
	$(BIN)/pip install --quiet -e plugins/$*
	@touch $@

lint: $(READY) ## Check style, types and the import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy delegate_sdk $(foreach plugin,$(PLUGINS),$(plugin)/delegate_$(notdir $(plugin)))
	$(BIN)/lint-imports --no-cache

format: $(READY) ## Fix what ruff can
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Only those who change a schema need flatc. Its output differs by version, so the version is pinned.
FLATC_VERSION := 25.12.19
FLATC ?= .tools/flatc/bin/flatc
GENERATE := $(FLATC) --python --gen-onefile --gen-object-api --gen-all

.tools/flatc/bin/flatc:
	@command -v micromamba >/dev/null || { echo "This needs flatc $(FLATC_VERSION): install micromamba, or pass FLATC=path/to/flatc"; exit 1; }
	micromamba create --quiet --yes --prefix "$(CURDIR)/.tools/flatc" --channel conda-forge flatbuffers=$(FLATC_VERSION)

# Not from the environment, where OUT often means something else.
OUT := .
generate: $(FLATC) ## Write the Python code for the FlatBuffers schemas
	$(GENERATE) -o $(OUT)/delegate_sdk/format schema/program.fbs
	$(foreach plugin,$(PLUGINS),$(GENERATE) -o $(OUT)/$(plugin)/delegate_$(notdir $(plugin)) $(plugin)/schema/*.fbs &&) true

check-generated: $(FLATC) ## Check that it is current
	@rm -rf build/generated && $(MAKE) --silent generate OUT=build/generated
	@cd build/generated && for file in $$(find . -name '*.py'); do \
		cmp "$$file" "$(CURDIR)/$$file" || { echo "$$file is stale; run make generate"; exit 1; }; done

include $(wildcard mk/*.mk plugins/*/targets.mk)
