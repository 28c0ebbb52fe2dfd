"""One file a check: runs in, a verdict out."""
