"""The attacks by name."""

from pcformer.robustness.attacks import Attack, Typos, WordOrder
from pcformer.robustness.charmer import Charmer
from pcformer.robustness.gradients import PGD, HotFlip
from pcformer.robustness.misspell import Misspell
from pcformer.robustness.recipes import PWWS, Adaptive, BertAttack, Bugs, DeepWordBug, Synonyms, TextBugger, TextFooler

_RECIPES = TextFooler, PWWS, BertAttack, TextBugger, DeepWordBug
ATTACKS: dict[str, type[Attack]] = {
    kind.name: kind for kind in (Typos, WordOrder, Bugs, Synonyms, *_RECIPES, Adaptive, Charmer, Misspell, HotFlip, PGD)
}
