"""Importing this spares every later garbage collection the objects that exist by then."""

import gc

gc.freeze()
