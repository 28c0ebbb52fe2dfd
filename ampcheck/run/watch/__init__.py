"""Carries out a plan on code that something else drives, and fills a `Run`."""
