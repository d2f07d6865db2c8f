"""`python -m gacc.launcher`, which is the same as `gacc`."""

import sys

from gacc.launcher.commands.main import main

if __name__ == "__main__":
    sys.exit(main())
