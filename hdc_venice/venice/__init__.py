"""Venice-H1: re-ranking the masks of any model. Equation numbers are those of its paper.

The *host* is the model whose masks are re-ranked, and each mask that it proposes is a *candidate*.
The host's own prediction is the *default*, and the other candidates are the *alternatives*.
The *gate* is the set of thresholds that decides whether an alternative replaces the default.

Shapes: B samples, N candidates, D embedding size. This package does not import detectron2.
"""

from hdc_venice.venice.candidates import Candidates
from hdc_venice.venice.fitting.cache import Cache, build_cache
from hdc_venice.venice.fitting.loop import fit
from hdc_venice.venice.model import Selection, Venice
from hdc_venice.venice.recipe import Recipe
from hdc_venice.venice.samples import Samples, label

__all__ = [
    "Cache",
    "Candidates",
    "Recipe",
    "Samples",
    "Selection",
    "Venice",
    "build_cache",
    "fit",
    "label",
]
