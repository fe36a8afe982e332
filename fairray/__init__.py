"""Fine-tune CLIP fairly on Ray, and show whether the gap fell."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Resolved on first use, so that `fairray --help` loads no torch and the solver loads no Ray.
_MODULES = {
    "fairray.config": ("Job", "load_job", "override_job"),
    "fairray.config.json_schema": ("job_schema",),
    "fairray.data.cache": ("clear_cache", "list_cache"),
    "fairray.data.drafting": ("init_job",),
    "fairray.data.images": ("load_image",),
    "fairray.errors": ("RunError", "UserError"),
    "fairray.folder": ("RunFolder",),
    "fairray.objective": (
        "ConvergenceWarning",
        "FairnessPenalty",
        "entropy",
        "kl_distance",
        "kl_divergence",
        "mmd_distance",
        "self_information",
        "sinkhorn",
        "sinkhorn_distance",
        "wasserstein_distance",
    ),
    "fairray.run.audit": ("audit",),
    "fairray.run.checking": ("check",),
    "fairray.run.listener": ("Listener",),
    "fairray.run.study": ("compare",),
    "fairray.runtime.commands": ("demo", "evaluate", "study", "train"),
    "fairray.runtime.jobs": ("JobsClient",),
    "fairray.runtime.service": ("start_service", "stop_service"),
    "fairray.runtime.submission": ("submit",),
    "fairray.runtime.tuning": ("tune",),
    "fairray.search.conclusion": ("SearchResult",),
    "fairray.serving.classifier": ("Classifier", "load_model"),
    "fairray.serving.prediction": ("predict",),
    "fairray.tracking.models": ("register",),
    "fairray.tracking.records": ("list_runs", "show_run", "sync_run"),
    "fairray.tracking.server": ("serve_ui",),
}
_PUBLIC = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'fairray' has no attribute {name!r}")
    return getattr(import_module(_PUBLIC[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
