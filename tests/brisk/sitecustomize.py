"""Run by every Python that a test starts, but for those that `tests/conftest.py` leaves out.

Searching torch's objects for garbage, while it is imported and again at exit, takes a fifth of a short process's time.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
