"""Vision papers that learn where to look."""

__version__ = "0.1.0"

import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import UserError

if TYPE_CHECKING:
    from .api import evaluate, load, train

__all__ = ["UserError", "evaluate", "load", "train"]

# Libraries that we import ask every notebook for widgets. Our progress bars are plain text.
warnings.filterwarnings("ignore", "IProgress not found")


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, so it waits until a function is asked for.
    if name in __all__:
        return getattr(import_module(".api", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
