"""Takes a run past its first steps: it skips their arithmetic, and watches a few late ones."""
