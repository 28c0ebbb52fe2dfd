"""Lets `python -m ampcheck` run the `ampcheck` command."""

import sys

from ampcheck.cli import main

sys.exit(main())
