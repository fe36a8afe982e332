import uuid

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from pyarrow.fs import FSSpecHandler, PyFileSystem


@pytest.fixture
def uri(monkeypatch):
    """A new place in a bucket in memory."""

    class Bucket(MemoryFileSystem):
        def find(self, *arguments, **options):
            return {name[1:]: info for name, info in super().find(*arguments, **options).items()}

    monkeypatch.setattr("fairray.storage.locations._s3", lambda _: PyFileSystem(FSSpecHandler(Bucket())))
    for name, seconds in {"PULSE": 0.05, "EXPIRY": 2, "SETTLING": 0}.items():
        monkeypatch.setattr(f"fairray.storage.lease.{name}_SECONDS", seconds)
    monkeypatch.setattr("fairray.storage.working_copy.LAST_WAIT_SECONDS", 0)
    return f"s3://bucket/{uuid.uuid4().hex}"
