"""One file for each other library that ampcheck must know about."""
