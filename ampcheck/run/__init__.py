"""One run: what it is asked to do (`Plan`), how a mode is imposed, and what it saw (`Run`)."""
