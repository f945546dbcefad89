.PHONY: test-newest-python

# The newest that conda-forge has of each build; "t" is free-threaded. Pinned, since wheels lag behind a release.
NEWEST_PYTHONS ?= 3.15 3.14t
# What rests on the interpreter (locks, signals, forks, C extensions, files), less the long runs. ARGS names others.
NEWEST_TESTS = tests/runtime tests/format tests/ir plugins/nnpi_like -k "not (memory_is_flat or fuzz or conformance$(NEEDS_GIL))"
# Loading a backend's library would turn the GIL back on for all later tests.
NEEDS_GIL = $(if $(filter %t,$*), or xnnpack_like)

test-newest-python: $(addprefix test-python-,$(NEWEST_PYTHONS)) ## Run the runtime's tests on the newest Pythons, without torch

.PRECIOUS: .tools/python-%/.ready
.tools/python-%/.ready:
	@command -v micromamba >/dev/null || { echo "This gets Python $* from conda-forge: install micromamba"; exit 1; }
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --channel conda-forge pip "python=$(*:t=).*=*_cp$(subst .,,$*)"
	@# A build folder of its own, so that no other install takes its slow kernels for up to date.
	printf '[build]\nbuild_base = build/python-$*\n' > $(@D)/setup.cfg
	@touch $@

test-python-%: .tools/python-%/.ready
	rm -rf $(addsuffix /build/python-$*,. $(PLUGINS))
	CC="$(CC)" CFLAGS=-DCOMPACT DIST_EXTRA_CONFIG="$(CURDIR)/$(<D)/setup.cfg" \
		$(<D)/bin/python -m pip install --quiet --root-user-action=ignore pytest pytest-xdist hypothesis . $(addprefix ./,$(PLUGINS))
	$(if $(NEEDS_GIL),PYTHON_GIL=0) PYTHONPATH=mk $(<D)/bin/pytest -q -c pyproject.toml -p without_torch -o faulthandler_timeout=120 -o faulthandler_exit_on_timeout=true \
		$(or $(ARGS),-n 2 $(NEWEST_TESTS))
