"""Each name, method, option and flag that a release's manual shows is still there."""

import os
import re
import subprocess
import sys

import pytest

import perdure
from perdure.testing import ScriptedModel
from tests.compatibility import public_names
from tests.support.releases import export, importing_from

FOR_CONTRIBUTORS = ("contributing.md", "architecture.md")
MANUALS = ["7ed4647"]
"""The commits of the releases whose manuals still hold."""
# The manual has each of these words, but only for something else.
NOT_SHOWN = {"Result id", "ToolContext session_id"}
# These were removed on purpose, and CHANGELOG.md gives the upgrade step.
REMOVED = {"Batch has_given_inputs", "SyncBatch has_given_inputs"}
_CODE = re.compile(r"^```.*?^```|`[^`]+`", re.DOTALL | re.MULTILINE)


def shown_by(tree):
    """The public names of the release in `tree` whose words all appear as code in its manual."""
    pages = [tree / "README.md", *tree.glob("docs/*.md")]
    text = "\n".join(page.read_text() for page in pages if page.name not in FOR_CONTRIBUTORS)
    code = " ".join(_CODE.findall(text))
    words = {*re.findall(r"\w+", code), *re.findall(r"[\w-]+", code)}
    command = [sys.executable, "-m", public_names.__name__]
    listed = subprocess.check_output(
        command, cwd=tree, env=os.environ | importing_from(tree), text=True
    )
    package, *names = listed.splitlines()
    assert package == str(tree / "perdure" / "__init__.py")
    # A manual seldom names the class of a result, but it does show that class's members.
    return {
        name
        for name in set(names) - NOT_SHOWN
        if words.issuperset(name.split()[1:] or [name.rpartition(".")[2]])
    }


@pytest.mark.parametrize("commit", MANUALS)
def test_what_a_released_manual_shows_is_still_there(commit, tmp_path):
    shown = shown_by(export(commit, tmp_path, "docs", "README.md"))
    samples = {"perdure.Agent", "Agent max_iters", "Reply confirm by", "perdure run --session"}
    assert samples <= shown
    assert sorted(shown - REMOVED - set(public_names.public_names())) == []


async def test_the_options_that_local_passes_on_do_arrive(world, monkeypatch):
    """No signature shows what `**worker_options` takes, so each option is given a bad value."""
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
