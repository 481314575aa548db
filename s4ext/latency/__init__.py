"""Latency as a cost: a table of the times of steps on a target, and the timing of whole models."""

from s4ext.latency.profiling import profile
from s4ext.latency.stopwatch import measure
from s4ext.latency.table import LatencyTable
from s4ext.latency.target import Target
from s4ext.latency.winner import first_within

__all__ = ["LatencyTable", "Target", "first_within", "measure", "profile"]
