"""Fine-tune CLIP fairly on Ray, and show whether the gap fell."""

import lazy_loader

__version__ = "0.1.0"

# The public names are those of __init__.pyi. Each is imported on first use, so that `fairray --help` loads
# no torch and the solver loads no Ray.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
