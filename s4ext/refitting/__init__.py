"""Makes a pretrained model a supernet by least squares, with no training."""

from s4ext.refitting.supernet import least_images, refit_supernet
from s4ext.refitting.views import Views

__all__ = ["Views", "least_images", "refit_supernet"]
