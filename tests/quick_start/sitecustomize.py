"""The tests start hundreds of processes. Collecting garbage while they import and exit is a third of their time."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
