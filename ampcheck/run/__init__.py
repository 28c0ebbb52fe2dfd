"""One training run: what it should do (`Plan`), how a mode is applied, and its record (`Run`)."""
