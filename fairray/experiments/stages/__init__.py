"""The six stages of a run. They plan and gather here, and hand their heavy work to the executor."""

from fairray.experiments.stages.adapting import adapt_head
from fairray.experiments.stages.embedding import embed
from fairray.experiments.stages.exporting import export
from fairray.experiments.stages.familiarity import fit_familiar
from fairray.experiments.stages.heads import fit_head
from fairray.experiments.stages.preparation import prepare
from fairray.experiments.stages.scoring import score
from fairray.experiments.stages.training import train

__all__ = ["adapt_head", "embed", "export", "fit_familiar", "fit_head", "prepare", "score", "train"]
