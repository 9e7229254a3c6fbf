"""Single-cell discriminant analysis (Shi et al.): a graph of cells and the axes that preserve it."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
