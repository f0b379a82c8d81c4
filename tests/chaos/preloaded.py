"""Work that the fork server does once, so that no worker need do it as it starts."""

from temporalio.worker._worker import load_default_build_id

load_default_build_id()  # it hashes every imported module, and is remembered
