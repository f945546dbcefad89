# A package that pins or brings large dependencies is tested in an environment of its own, $(VENV)-NAME, which borrows
# the rest from the development environment.
SITE_PACKAGES = $$($(1)/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

.PRECIOUS: $(VENV)-%/.borrows
$(VENV)-%/.borrows: | $(READY)
	$(BIN)/python -m venv $(@D)
	echo "import site; site.addsitedir('$(call SITE_PACKAGES,$(VENV))')" > "$(call SITE_PACKAGES,$(@D))/borrowed.pth"
	@touch $@
