PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
NATIVE := $(shell find plugins -name build -prune -o \( -name '*.c' -o -name '*.h' -o -name setup.py \) -print)
READY := $(VENV)/.ready

.PHONY: test demo setup lint format generate check-generated

test: $(READY)
	$(BIN)/pytest -q -n 2 $(ARGS)

# make demo ARGS="photo.jpg --model path/to/resnet-50"
demo: $(READY)
	$(BIN)/python examples/classify.py $(ARGS)

setup: $(READY)

$(VENV)/.packages: requirements-dev.txt $(wildcard plugins/*/requirements-dev.txt)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(addprefix -r ,$^)
	touch $@

$(READY): $(VENV)/.packages pyproject.toml $(addsuffix /pyproject.toml,$(PLUGINS)) $(NATIVE)
	$(BIN)/pip install --quiet -e '.[torch]' $(addprefix -e ,$(PLUGINS))
	touch $@

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy delegate_sdk $(foreach plugin,$(PLUGINS),$(plugin)/delegate_$(notdir $(plugin)))
	$(BIN)/lint-imports --no-cache

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Only those who change a schema need flatc. Its output differs by version, so the version is pinned.
FLATC_VERSION := 25.12.19
FLATC ?= .tools/flatc/bin/flatc
GENERATE := $(FLATC) --python --gen-onefile --gen-object-api --gen-all

.tools/flatc/bin/flatc:
	@command -v micromamba >/dev/null || { echo "Install micromamba, or pass FLATC=path/to/flatc $(FLATC_VERSION)"; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/flatc --channel conda-forge flatbuffers=$(FLATC_VERSION)

OUT ?= .
generate: $(FLATC)
	$(GENERATE) -o $(OUT)/delegate_sdk/format schema/program.fbs
	$(foreach plugin,$(PLUGINS),$(GENERATE) -o $(OUT)/$(plugin)/delegate_$(notdir $(plugin)) $(plugin)/schema/*.fbs &&) true

check-generated: $(FLATC)
	@rm -rf build/generated && $(MAKE) --silent generate OUT=build/generated
	@cd build/generated && for file in $$(find . -name '*.py'); do \
		cmp "$$file" "$(CURDIR)/$$file" || { echo "$$file is stale; run make generate"; exit 1; }; done

include $(wildcard mk/*.mk plugins/*/targets.mk)
