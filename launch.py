"""The same program as the installed `arobust` command: `python launch.py --config=configs/quickstart.py`."""

import sys

from arobust.cli import main

if __name__ == "__main__":
    sys.exit(main())
