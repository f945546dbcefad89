.PHONY: op-sweep

# make op-sweep ARGS="--dtypes float16,int64 --cap 3 --modes c --jobs 2"; ARGS=--resume goes on after an interruption.
op-sweep: $(READY) ## Compare every operator with PyTorch (long)
	$(BIN)/python tests/op_sweep.py $(ARGS)
