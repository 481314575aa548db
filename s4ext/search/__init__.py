"""Moves and searches a space, given any function that scores subnets."""

from s4ext.search.evolution import Evolution, evolve
from s4ext.search.exploration import Exploration, Iteration, Survey, explore
from s4ext.search.gradient import Gradient, accuracy_gradient
from s4ext.search.results import Candidate, Generation, SearchResult
from s4ext.search.scoring import ImageScorer, Score

__all__ = [
    "Candidate",
    "Evolution",
    "Exploration",
    "Generation",
    "Gradient",
    "ImageScorer",
    "Iteration",
    "Score",
    "SearchResult",
    "Survey",
    "accuracy_gradient",
    "evolve",
    "explore",
]
