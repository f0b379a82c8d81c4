"""What draws on a terminal, and asks at it."""

import lazy_loader

# Each name of `__init__.pyi` is imported when first used, so that `--help` is quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
