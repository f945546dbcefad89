"""What the commands do, and the torch.compile backend. Not a public API: scripts use the commands' --json."""
