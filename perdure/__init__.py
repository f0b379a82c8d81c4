"""A runtime for AI agents that cannot lose their place."""

import lazy_loader

# Each name of `__init__.pyi` is imported when first used, so a program pays only for what it needs.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = sorted({*_names} - {"MCPServer", "ServerOptions"})  # those need an extra
