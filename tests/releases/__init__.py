"""Checks this checkout against each release's own code. These settings come before the import of torch."""

import os
import sys

os.environ["OMP_NUM_THREADS"] = "1"  # A process with torch's threads could not fork safely.
sys.dont_write_bytecode = False  # Otherwise every command would compile gacc again.
