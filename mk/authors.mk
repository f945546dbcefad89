.PHONY: support api-docs tutorial

SUPPORT_TABLES := $(addprefix support-,$(notdir $(PLUGINS)))

# Runs the whole conformance kit on each plugin, and writes docs/support/. One plugin: make support-NAME
support: $(SUPPORT_TABLES)

support-%: $(READY)
	$(BIN)/delegate verify $* --table docs/support/$*.md $(ARGS)

api-docs: $(READY)
	$(BIN)/python docs/api_reference.py > docs/api.md.new && mv docs/api.md.new docs/api.md

# Runs every block of docs/tutorial.md, from `delegate new` on.
tutorial: $(READY) $(FLATC)
	PATH="$(abspath $(dir $(FLATC))):$$PATH" $(BIN)/pytest -q tests/testing/follow_tutorial.py
