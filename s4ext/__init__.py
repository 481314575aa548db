"""Size-aware search for vision transformers, on native CUDA and CPU kernels."""

import lazy_loader

__version__ = "0.1.0"

# The public names are listed in __init__.pyi. Each is imported when it is first used, so that the
# command line starts without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
