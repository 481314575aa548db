"""The drivers: they move and search a space, given any function that scores subnets."""

from s4ext.search.evolution import Candidate, Generation, SearchResult, evolve
from s4ext.search.exploration import Exploration, Iteration, Survey, explore
from s4ext.search.gradient import Gradient, accuracy_gradient
from s4ext.search.scoring import ImageScorer, Score

__all__ = [
    "Candidate",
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
