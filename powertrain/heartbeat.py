"""Counts signs of progress, for the watchdog. Collectives count by themselves."""

beats = 0


def beat() -> None:
    global beats
    beats += 1
