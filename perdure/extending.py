"""Helpers for writing a toolset, a notification channel or a page for approvers."""

import lazy_loader

# Each name of `extending.pyi` is imported when first used, so that grep's process starts at once.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__package__, __file__)
