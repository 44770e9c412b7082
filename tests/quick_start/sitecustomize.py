"""The tests start hundreds of processes. Collecting garbage while they import and exit is a third of their time."""

import atexit
import gc
import sys

gc.set_threshold(200_000)


@atexit.register
def _skip_the_last_collection():
    if "triton" not in sys.modules:  # which would report what is left as leaks
        gc.freeze()
