.PHONY: fuzz fuzz-c check-large-weights

RUNS ?= 100000
fuzz: $(READY) ## Fuzz the reader and the plugins' loaders under AddressSanitizer (Linux and gcc)
	$(BIN)/pip install --quiet 'atheris>=3'
	$(BIN)/python tests/format/fuzz.py -runs=$(RUNS) $(ARGS)

fuzz-c: RUNS = 1000000
fuzz-c: $(READY) ## Fuzz the C runtime and xnnpack_like's payloads under ASan and UBSan (needs clang; long)
	PYTHONPATH=tests $(BIN)/python -m tests.c.c_fuzzing -runs=$(RUNS) $(ARGS)

check-large-weights: $(READY) ## Lower, save and load weights past 2 GiB, and check the memory that takes
	$(BIN)/python tests/format/large_weights.py $(ARGS)
