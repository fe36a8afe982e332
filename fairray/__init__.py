"""Fine-tune CLIP fairly on Ray, and show whether the gap fell."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Resolved on first use, so that `fairray --help` loads no torch and the solver loads no Ray.
_PUBLIC = {
    "FairnessPenalty": "fairray.objective",
    "sinkhorn_distance": "fairray.objective",
}
__all__ = sorted(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'fairray' has no attribute {name!r}")
    return getattr(import_module(_PUBLIC[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
