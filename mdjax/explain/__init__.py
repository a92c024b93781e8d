"""Attribution maps for any JAX callable. Names load on first use, so `predict` does not import LIME's dependencies."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
