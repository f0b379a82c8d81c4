"""The commands whose work is long, or slow to import. `arguments` declares them."""

import lazy_loader

# Each module of `__init__.pyi` is imported when first used, so that `--help` is quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
