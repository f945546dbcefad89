.PHONY: demo-speech

# make demo-speech ARGS="speech.wav --time"
demo-speech: $(INSTALLED) ## Transcribe a WAV file with Whisper (downloads it)
	$(BIN)/python examples/transcribe.py $(ARGS)
