"""The garbage collector's settings for a process that only serves: a worker or a gateway."""

import gc


def tune_garbage_collector() -> None:
    """A full collection stalls every stream, so make them short and rare."""
    gc.collect()
    gc.freeze()  # or each would walk the SDKs
    # Python's default takes whatever lives from one token to the next for long-lived.
    if gc.get_threshold()[0] in (700, 2000):
        gc.set_threshold(10_000, 2, 1)
