"""Error per layer: of delegates against the reference runtime, and of one program against another."""
