"""Tables, vendor exports, plots and the HTML report, for any policy's panel."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
