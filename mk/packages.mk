.PHONY: dist check-install api-snapshot bench-footprint

# Each wheel is built from its sdist, which shows that the sdist is whole.
dist: $(VENV)/.tools ## Build the wheels and sdists of every distribution, in dist/
	rm -rf dist
	$(foreach source,. $(ALL_PLUGINS),$(BIN)/pyproject-build --quiet --no-isolation --outdir dist $(source) &&) ls dist

check-install: dist ## Install them outside the checkout, and from git (HEAD), and use them
	$(BIN)/pytest -q tests/packaging/installs.py $(ARGS)

api-snapshot: $(READY) ## Record the public API, after adding to it
	$(BIN)/python tests/packaging/public_api.py

# While dist/ stays the same, running the script again reuses its environments.
bench-footprint: dist $(INSTALLED) ## Compare the runtime's size and start-up with ONNX Runtime's
	$(BIN)/python benchmarks/footprint.py $(ARGS)
