"""The environment variables and logging that Ray is run with."""

import atexit
import gc
import logging
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

REAL_HOME = "FAIRRAY_REAL_HOME"
WATCH_SECONDS = 2
# Ray would allow a stopped job three seconds to close its records and send the last checkpoint.
STOPPING_SETTINGS = {"RAY_JOB_STOP_WAIT_TIME_S": "120"}
TRAINING_SETTINGS = {
    # Under `uv run`, Ray would copy the working directory, data and all.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    # Tune would take over Ctrl-C, and insist on a metric in every result.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
}


def set_up_process() -> None:
    """Call first in a command or a worker; never in a caller's own process."""
    # A process that Ray started inherits the home that its daemons were given.
    if REAL_HOME in os.environ:
        os.environ["HOME"] = os.environ[REAL_HOME]
    # At Python's own threshold, a quarter of the time to import torch and to exit is spent seeking garbage.
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)


@contextmanager
def environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def keeping_sigterm() -> Iterator[None]:
    """`ray.init` takes SIGTERM over, and aborts a process that has not ended three seconds after it."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def logging_to(log_file: Path) -> Iterator[None]:
    logger, handler = logging.getLogger("ray"), logging.FileHandler(log_file, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    before, logger.handlers = logger.handlers, [handler]
    try:
        yield
    finally:
        logger.handlers = before
        handler.close()
