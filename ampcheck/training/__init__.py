"""One training step of a case, in one precision mode."""
