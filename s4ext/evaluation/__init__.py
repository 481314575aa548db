"""Inherited accuracy: many subnets, one supernet, shared work done once."""

from s4ext.evaluation.by_class import ClassAccuracy
from s4ext.evaluation.evaluator import Evaluator

__all__ = ["ClassAccuracy", "Evaluator"]
