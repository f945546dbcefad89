.PHONY: op-sweep bench-fallback

# make op-sweep ARGS="--dtypes float16,int64 --cap 3 --modes c --jobs 2"; ARGS=--resume goes on after an interruption.
op-sweep: $(READY) ## Compare every operator with PyTorch (long)
	PYTHONPATH=tests $(BIN)/python -m tests.ops.op_sweep $(ARGS)

bench-fallback: $(READY) ## Time the ops that xnnpack_like runs in plain C or composes
	$(BIN)/python benchmarks/fallback.py $(ARGS)
