"""`python -m eggfuse`, which is the `eggfuse` command."""

import sys

from eggfuse.cli import main

if __name__ == "__main__":
    sys.exit(main())
