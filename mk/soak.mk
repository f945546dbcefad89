.PHONY: soak

soak: $(READY) ## Check that memory is flat over 100,000 calls on every backend (long)
	SOAK_CALLS=100000 $(BIN)/pytest tests/runtime/test_resources.py -k many_calls
