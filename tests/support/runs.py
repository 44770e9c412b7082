"""Running a runner, and reading what it has warned of."""

import logging

from jobs import (
    Classifier,
)


def run(kind=Classifier, **settings):
    runner = kind(**settings)
    runner.run()
    return runner


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
