"""Which runs a question needs, and how far they may differ."""
