"""What a run can still use of its folder, after a disk or a copy has damaged some of it."""

import logging
from pathlib import Path

from fairray.errors import UserError
from fairray.evaluation.predictions import read_all_rows
from fairray.model.usage import USAGE_FILE, checked_usage
from fairray.storage.checkpoints import CheckpointStore
from fairray.storage.folder import RunFolder
from fairray.storage.history import unbroken_until

logger = logging.getLogger(__name__)


def output_fault(folder: RunFolder) -> str | None:
    """What is wrong with a file that scoring wrote, if anything. To be deleted is no fault."""
    readers = {
        folder.metrics_file: folder.metrics,
        folder.predictions_file: lambda: read_all_rows(folder),
        folder.model_folder / USAGE_FILE: lambda: checked_usage(folder.model_folder),
    }
    for path, read in readers.items():
        try:
            if path.exists():
                read()
        except UserError as error:
            return str(error).rpartition(";")[0]
    return None


def mend_report(folder: RunFolder) -> None:
    """It is drawn from the other files, so a damaged one needs no scoring."""
    if not all(map(Path.exists, (folder.report_file, folder.metrics_file, folder.predictions_file))):
        return
    if b"\0" in (page := folder.report_file.read_bytes()) or b"</html>" not in page:
        from fairray.report.pages import write_run_report

        logger.warning("%s is damaged, so it is written again.", folder.report_file)
        write_run_report(folder)


def require_checkpoints(folder: RunFolder) -> None:
    """A run that has been scored is never trained anew."""
    if folder.summary().steps and not CheckpointStore(folder.checkpoint_folder).sound_steps():
        cause = f"{fault}, and " if (fault := output_fault(folder)) else ""
        raise UserError(
            f"{cause}{folder} has lost its checkpoints, so it would be trained anew; "
            "score its model with `fairray evaluate`, or choose another folder with --out"
        )


def rewind(folder: RunFolder, checkpoints: CheckpointStore, steps_per_epoch: int) -> int:
    """Returns the step that training goes on from, and leaves no checkpoint that is later or damaged.

    The holder of the folder's lock does this once, so that workers need only look at headers.
    """
    sound, whole, summary = checkpoints.sound_steps(), unbroken_until(folder.history()), folder.summary()
    recorded = [step for step in sound if (step, not step % steps_per_epoch) <= whole]
    step = max(sound, default=0)
    if step and step not in recorded:
        # Lost records are worth a few steps again, but neither a whole training nor a finished model.
        if recorded and not summary.steps:
            step = max(recorded)
            logger.warning("%s is damaged, so the steps after %d are repeated.", folder.history_file, step)
        else:
            folder.update_summary(warnings=[*summary.warnings, folder.history_warning(whole[0])])
    checkpoints.keep_only([each for each in sound if each <= step])
    return step
