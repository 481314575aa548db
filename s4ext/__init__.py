"""Size-aware search for vision transformers, on native CUDA and CPU kernels."""

from s4ext import ops
from s4ext.errors import BackendError, BudgetError, S4Error, S4Warning
from s4ext.evaluation import Evaluator
from s4ext.families import ViT
from s4ext.space import Budget, SearchSpace, Subnet, Subnets
from s4ext.supernet import Model, Preprocessing, Supernet

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "Budget",
    "BudgetError",
    "Evaluator",
    "Model",
    "Preprocessing",
    "S4Error",
    "S4Warning",
    "SearchSpace",
    "Subnet",
    "Subnets",
    "Supernet",
    "ViT",
    "ops",
]
