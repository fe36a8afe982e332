"""On Ctrl-C or SIGTERM, the runs that are training write a checkpoint before the command stops."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fairray.storage.checkpoints import CheckpointStore

SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Kubernetes kills a pod 30 seconds after its SIGTERM.
PATIENCE_SECONDS = 20
POLL_SECONDS = 0.05


@contextmanager
def saving_when_signalled(training: set[CheckpointStore]) -> Iterator[None]:
    """`training` has the runs that are under way. A second signal stops the command at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    before = {
        number: handler for number, handler in handlers.items() if handler not in (None, signal.SIG_IGN)
    }

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def pass_on_once_saved(asked: set[CheckpointStore], number: int) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while any(store.is_requested() for store in asked & training) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        signal.pthread_kill(threading.main_thread().ident or 0, number)

    def request_checkpoints(number: int, frame: Any) -> None:
        restore()
        for store in (asked := set(training)):
            with suppress(OSError):
                store.request()
        threading.Thread(target=pass_on_once_saved, args=(asked, number), daemon=True).start()

    for number in before:
        signal.signal(number, request_checkpoints)
    try:
        yield
    finally:
        restore()
