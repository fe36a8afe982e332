"""Keeps two commands from writing to one remote folder. A bucket has no locks, so a writer shows a pulse.

A conditional write would be simpler, but pyarrow has none, and not every S3-compatible store honours one.
"""

import io
import json
import threading
import time
import uuid
from contextlib import suppress
from typing import Any

from fairray.errors import UserError
from fairray.storage.locations import Remote

LEASE_FILE = ".lease.json"
PULSE_SECONDS = 3.0
# A writer stops after half of this without a pulse of its own; others wait for all of it.
EXPIRY_SECONDS = 30.0
# Of commands that claim a folder within this time, the last to write keeps it.
SETTLING_SECONDS = 2.0


class Lease:
    """No clocks are compared: a lease has expired when it is seen not to change."""

    def __init__(self, remote: Remote) -> None:
        self.holder, self.lost = uuid.uuid4().hex, False
        self._remote, self._renewed_at = remote, 0.0
        self._over = threading.Event()
        self._pulse = threading.Thread(target=self._keep_renewing, daemon=True)

    def acquire(self, known_dead: str | None) -> str | None:
        """Returns the holder before this one."""
        seen = self._read()
        if seen and not seen["released"] and seen["holder"] != known_dead:
            deadline = time.monotonic() + EXPIRY_SECONDS
            while time.monotonic() < deadline:
                time.sleep(PULSE_SECONDS / 2)
                self._refuse_unless(self._read() == seen)
        self._write()
        time.sleep(SETTLING_SECONDS)
        self._refuse_unless(self._read().get("holder") == self.holder)
        self._pulse.start()
        return seen.get("holder")

    def require(self) -> None:
        """Call before each write to the folder."""
        if self.lost:
            raise OSError("another command has taken the folder over")
        if time.monotonic() - self._renewed_at > EXPIRY_SECONDS / 2:
            raise OSError("the storage does not answer")

    def release(self) -> None:
        self._over.set()
        self._pulse.join()
        with suppress(OSError):
            self.require()
            self._write(released=True)

    def _keep_renewing(self) -> None:
        while not (self.lost or self._over.wait(PULSE_SECONDS)):
            with suppress(OSError):
                # Storage that is just starting may not find the file yet, which shows no other holder.
                holder = self._read().get("holder")
                self.lost = holder not in (self.holder, None)
                if holder == self.holder:
                    self._write()

    def _refuse_unless(self, free: bool) -> None:
        if not free:
            raise UserError(
                f"another command is writing to {self._remote.uri}; wait, or choose another with --out"
            )

    def _read(self) -> dict[str, Any]:
        return json.loads(self._remote.read(LEASE_FILE) or "{}")

    def _write(self, released: bool = False) -> None:
        began = time.monotonic()
        content = {"holder": self.holder, "released": released, "pulse": uuid.uuid4().hex}
        self._remote.write(LEASE_FILE, io.BytesIO(json.dumps(content).encode()))
        self._renewed_at = began
