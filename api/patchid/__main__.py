"""Run the command line as `python -m patchid`."""

import sys

from patchid.cli import main

sys.exit(main())
