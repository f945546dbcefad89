.PHONY: dist check-install api-snapshot bench-footprint

# Each wheel is built from its sdist, which shows that the sdist is whole.
BUILD_DIST = $(BIN)/pyproject-build --quiet --no-isolation --outdir dist
# auditwheel gives each compiled wheel the oldest manylinux tag that its symbols allow. We link only to the C
# library, so there is nothing to bundle, and with no patcher a new dependency stops the build.
REPAIR_DIST = $(BIN)/auditwheel repair --patcher none --wheel-dir dist dist/*-linux_*.whl && rm dist/*-linux_*.whl

dist: $(VENV)/.tools ## Build the sdists and manylinux wheels, in dist/
	rm -rf dist
	$(foreach source,. $(ALL_PLUGINS) bridges/executorch,$(BUILD_DIST) $(source) &&) $(REPAIR_DIST)
	@ls dist

check-install: dist ## Install them outside the checkout, and from git (HEAD), and use them
	$(BIN)/pytest -q tests/packaging/installs.py $(ARGS)

api-snapshot: $(READY) ## Record the public API, after adding to it
	$(BIN)/python tests/packaging/public_api.py

# While dist/ stays the same, running the script again reuses its environments.
bench-footprint: dist $(INSTALLED) ## Compare the runtime's size and start-up with ONNX Runtime's
	$(BIN)/python benchmarks/footprint.py $(ARGS)
