"""Model families: each turns a subnet into a list of steps."""

from s4ext.families.family import FAMILIES, Family
from s4ext.families.ladder import LadderDecoder
from s4ext.families.shunted import Shunted
from s4ext.families.swin import Swin
from s4ext.families.vit import ViT

# The public name passes through here, since its `from_autoformer` needs ViT to be registered.
from s4ext.space import SearchSpace

__all__ = ["FAMILIES", "Family", "LadderDecoder", "SearchSpace", "Shunted", "Swin", "ViT"]
