"""Melanoma detection research in functional JAX. Names load on first use, from the stub beside this file."""

import time

import lazy_loader

__version__ = "0.2.0"
_IMPORT_TIME = time.time()

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
