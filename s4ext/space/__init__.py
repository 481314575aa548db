"""Subnets, search spaces and budgets. Nothing here needs torch or names a family."""

from s4ext.space.budget import Budget, parse_size
from s4ext.space.choices import Direction
from s4ext.space.costs import count
from s4ext.space.dimension import Dimension
from s4ext.space.layout import Decision, Layout, Link, SizedStep, StageDecision
from s4ext.space.search_space import SearchSpace
from s4ext.space.steps import steps_of
from s4ext.space.subnet import Subnet
from s4ext.space.subnets import Subnets
from s4ext.space.values import Value

__all__ = [
    "Budget",
    "Decision",
    "Dimension",
    "Direction",
    "Layout",
    "Link",
    "SearchSpace",
    "SizedStep",
    "StageDecision",
    "Subnet",
    "Subnets",
    "Value",
    "count",
    "parse_size",
    "steps_of",
]
