"""Vision papers that learn where to look."""

__version__ = "0.1.0"

import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .messages import UnreadablePhotos, UserError

if TYPE_CHECKING:
    from .api import ablate, evaluate, replicate, train
    from .checking import check
    from .comparing import compare
    from .model import load

__all__ = ["train", "replicate", "ablate", "evaluate", "compare", "load", "check"]
__all__ += ["UserError", "UnreadablePhotos"]
_HOMES = {"check": ".checking", "compare": ".comparing", "load": ".model"}
_HOMES |= dict.fromkeys(["train", "replicate", "ablate", "evaluate"], ".api")

# Libraries that we import ask every notebook for widgets. Our progress bars are plain text.
warnings.filterwarnings("ignore", "IProgress not found")


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, so it waits until a function is asked for.
    if name in _HOMES:
        return getattr(import_module(_HOMES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
