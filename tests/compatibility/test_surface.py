"""Everything that a release offered is still there, and is no stricter."""

import pytest

import perdure
from perdure.testing import ScriptedModel
from tests.compatibility.surface.generate import listing_of
from tests.compatibility.surface.listing import breaks, loads
from tests.support.releases import LISTINGS, ROOT

RELEASES = [listing.stem for listing in LISTINGS.glob("*.txt")]
assert RELEASES

# The deliberate changes: a name, its released trait, and the trait that may take its place.
EXCEPTIONS = {
    # None means the model's own context size. A size that is given still holds.
    f"perdure.models.{model}(context_size)": ("default=128000", "default=null")
    for model in ("AnthropicModel", "OpenAIChatModel", "OpenAIResponsesModel")
}


def released(commit):
    return loads((LISTINGS / f"{commit}.txt").read_text())


def test_nothing_that_was_released_is_gone_or_stricter():
    current = loads(listing_of(ROOT))
    found = [
        f"Since {commit}, {what}."
        for commit in RELEASES
        for what in breaks(released(commit), current, EXCEPTIONS)
    ]
    assert not found, "\n".join(found)


async def test_the_options_that_are_listed_as_passed_on_do_arrive(world, monkeypatch):
    """The listing cannot see into `**worker_options`, so each of them is given a bad value."""
    monkeypatch.setenv("TEMPORAL_ADDRESS", world.address)
    agent = perdure.Agent("helper", model=ScriptedModel())
    refusals = {
        "grace": (perdure.ConfigurationError, "grace is -1"),
        "heartbeat_interval": (perdure.ConfigurationError, "heartbeat_interval is -1"),
        "heartbeat_timeout": (perdure.ConfigurationError, "heartbeat_timeout is -1"),
        "max_concurrent": (perdure.ConfigurationError, "max_concurrent is -1"),
        # This reaches Temporal's worker, which counts in unsigned integers.
        "max_cached_workflows": ((OverflowError, TypeError), "negative|failed to extract"),
    }
    for option, (error, message) in refusals.items():
        with pytest.raises(error, match=message):
            async with perdure.local(agent, task_queue=world.queue, **{option: -1}):
                pass
