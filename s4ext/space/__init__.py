"""Subnets, search spaces and budgets. Nothing here needs torch or names a family."""

from s4ext.space.budget import Budget, parse_size
from s4ext.space.layout import Decision, Layout, SizedStep, Value
from s4ext.space.search_space import SearchSpace
from s4ext.space.sizes import count
from s4ext.space.steps import steps_of
from s4ext.space.subnet import Subnet
from s4ext.space.subnets import Subnets

__all__ = [
    "Budget",
    "Decision",
    "Layout",
    "SearchSpace",
    "SizedStep",
    "Subnet",
    "Subnets",
    "Value",
    "count",
    "parse_size",
    "steps_of",
]
