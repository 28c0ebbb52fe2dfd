"""Support for libraries that need special handling, with one file for each."""
