import sys

from ampcheck.cli import main

sys.exit(main())
