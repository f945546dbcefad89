.PHONY: support api-docs tutorial

SUPPORT_TABLES := $(addprefix support-,$(notdir $(ALL_PLUGINS)))

# Runs the whole conformance kit on each plugin, and writes docs/support/. One plugin: make support-NAME
support: $(SUPPORT_TABLES) ## Write each plugin's table of supported ops

support-%: $(READY)
	$(BIN)/delegate verify $* --table docs/support/$*.md $(ARGS)

api-docs: $(READY) ## Write docs/api.md
	$(BIN)/python docs/api_reference.py > docs/api.md.new && mv docs/api.md.new docs/api.md

tutorial: $(READY) ## Run every block of docs/tutorial.md
	$(BIN)/pytest -q tests/testing/follow_tutorial.py
