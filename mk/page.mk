.PHONY: bench-page

# Needs Chromium. For another model: make bench-page ARGS=model.dlg
bench-page: $(READY) ## Time scrolling in the page of `inspect --html` (downloads a model)
	$(BIN)/python benchmarks/inspect_page.py $(ARGS)
