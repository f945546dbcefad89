"""One module for each command. They import heavy packages only inside `run`."""
