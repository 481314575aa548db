"""Size-aware search for vision transformers, on native CUDA and CPU kernels."""

from s4ext import ops
from s4ext.data import Data, load_data
from s4ext.errors import BackendError, BudgetError, S4Error, S4Warning
from s4ext.evaluation import ClassAccuracy, Evaluator
from s4ext.export import export_model
from s4ext.families import LadderDecoder, Shunted, Swin, ViT
from s4ext.geometry import Geometry
from s4ext.pipeline.final_model import load_model
from s4ext.pretrained.pretrained import Pretrained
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
    "ClassAccuracy",
    "Data",
    "Epoch",
    "Evaluator",
    "Exploration",
    "Generation",
    "Geometry",
    "Iteration",
    "LadderDecoder",
    "Model",
    "Preprocessing",
    "Pretrained",
    "S4Error",
    "S4Warning",
    "SearchResult",
    "SearchSpace",
    "Shunted",
    "Subnet",
    "Subnets",
    "Supernet",
    "Swin",
    "ViT",
    "evolve",
    "explore",
    "export_model",
    "load_data",
    "load_model",
    "ops",
    "train",
]
