"""Runs the command line as ``python -m thinwire``."""

import sys

from thinwire._cli import main

sys.exit(main())
