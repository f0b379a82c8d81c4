"""Models: the base class and the providers' adapters."""
