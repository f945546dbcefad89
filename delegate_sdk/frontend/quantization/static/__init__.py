"""The static schemes, whose activations have scales that calibration fixes. `recipe` puts the parts in order."""
