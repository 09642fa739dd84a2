"""Makes `python -m arobust` the same program as the installed `arobust` command."""

import sys

from arobust.cli import main

if __name__ == "__main__":
    sys.exit(main())
