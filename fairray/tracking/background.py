"""Mirrors a folder from a thread of its own, so that a slow or absent server never holds up training."""

import logging
import shlex
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from fairray.config import without_password
from fairray.config.platform import Tracking
from fairray.folder import RunFolder
from fairray.ray_job import RUN_LINE, ray_job_id
from fairray.threads import alongside
from fairray.tracking.client import import_mlflow, reason_for, resolve_uri
from fairray.tracking.mirror import Mirror, recorded_at

INTERVAL_SECONDS = 3
LAST_WAIT_SECONDS = 60
logger = logging.getLogger(__name__)


@contextmanager
def mirrored(folder: RunFolder, settings: Tracking) -> Iterator[None]:
    try:
        # On this thread: two threads that import large packages at once can trip over each other.
        import_mlflow()
    except ImportError:
        logger.warning("MLflow is not installed; the records stay in %s", folder.path)
        yield
        return
    uri = resolve_uri(settings.uri, recorded_at(folder).get("uri"))
    mirror, complete = Mirror(folder, uri, settings.experiment), threading.Event()

    def keep_mirroring(over: threading.Event) -> None:
        failing = announced = False
        while True:
            last_try = over.is_set()
            try:
                mirror.sync()
                failing = False
                if not announced and ray_job_id():
                    # A Ray job's metadata is fixed before the run exists, so its log holds the link.
                    logger.info(RUN_LINE.format(**recorded_at(folder)))
                announced = True
            except Exception as error:
                if not failing:
                    logger.warning(
                        "Cannot write to MLflow at %s (%s). The run goes on.",
                        without_password(uri),
                        reason_for(error),
                    )
                failing = True
            if last_try:
                return None if failing else complete.set()
            over.wait(INTERVAL_SECONDS)

    try:
        with alongside(keep_mirroring, LAST_WAIT_SECONDS):
            yield
    finally:
        if not complete.is_set():
            logger.warning(
                "MLflow lacks some records; send them later with: fairray runs sync %s",
                shlex.quote(str(folder)),
            )
