"""RiGPS: an actor and a critic per gene, trained to choose a panel."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
