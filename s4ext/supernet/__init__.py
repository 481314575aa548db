"""The weight-sharing supernet, and the plain models that come out of it."""

from s4ext.preprocessing import Preprocessing
from s4ext.supernet.model import Model
from s4ext.supernet.supernet import Supernet

__all__ = ["Model", "Preprocessing", "Supernet"]
