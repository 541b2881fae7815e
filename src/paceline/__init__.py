"""paceline trains PyTorch models: fast without tuning, and exactly resumable.

The names in `__all__` are the whole public API. Everything in the subpackages is internal.
"""

from paceline.core.config import Config, Sampling
from paceline.core.errors import UserError
from paceline.core.recipe import Recipe
from paceline.engine.api import train

__all__ = ["Config", "Recipe", "Sampling", "UserError", "train"]
__version__ = "0.1.0"
