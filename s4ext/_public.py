"""Gathers the names of `s4ext.__all__`."""

# ruff: noqa: F401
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
