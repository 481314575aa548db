"""Size-aware search for vision transformers, on native CUDA and CPU kernels."""

from s4ext import ops
from s4ext.data import Data, load_data
from s4ext.errors import BackendError, BudgetError, S4Error, S4Warning
from s4ext.evaluation import Evaluator
from s4ext.families import ViT
from s4ext.run.final_model import load_model
from s4ext.search import (
    Candidate,
    Exploration,
    Generation,
    Iteration,
    SearchResult,
    evolve,
    explore,
)
from s4ext.space import Budget, SearchSpace, Subnet, Subnets
from s4ext.supernet import Model, Preprocessing, Supernet
from s4ext.training import Epoch, train

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "Budget",
    "BudgetError",
    "Candidate",
    "Data",
    "Epoch",
    "Evaluator",
    "Exploration",
    "Generation",
    "Iteration",
    "Model",
    "Preprocessing",
    "S4Error",
    "S4Warning",
    "SearchResult",
    "SearchSpace",
    "Subnet",
    "Subnets",
    "Supernet",
    "ViT",
    "evolve",
    "explore",
    "load_data",
    "load_model",
    "ops",
    "train",
]
