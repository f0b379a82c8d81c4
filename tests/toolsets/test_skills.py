"""Skills, and the `Toolset` on which they are written."""

import os

import pytest

from perdure import ConfigurationError, Skills, ToolContext, ToolError, Toolset, workspace_tools
from perdure.testing import call
from tests.support.common import agent, recorder, results_of

CLEAN = (
    "---\nname: refunds\ndescription: Rückgaben, and when to give them.\n---\n# Steps\nBe kind.\n"
)
LINE = "- refunds: Rückgaben, and when to give them."


def write(root, path, content=CLEAN):
    (file := root / path).parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return file


async def listed(skills):
    return (await skills.instructions(None)).splitlines()[1:]


async def test_the_model_sees_names_loads_on_demand_and_runs_nothing_unasked(world, tmp_path):
    write(tmp_path, "refunds/SKILL.md", CLEAN.replace("name:", "allowed-tools: shell\nname:"))
    write(tmp_path, "refunds/scripts/pay.sh", "echo paid")
    helper = agent(
        call("load_skill", name="refunds"),
        call("read_skill_file", name="refunds", path="scripts/pay.sh"),
        call("shell", command="sh refunds/scripts/pay.sh"),
        system_prompt="Help.",
        tools=[Skills(tmp_path), *workspace_tools()],
        working_directories=[tmp_path],
    )
    async with world.serve(helper) as client:
        reply = await client.start("helper", "go")
        assert [one.name for one in (await reply.wait()).pending] == ["shell"]
        loaded, script = (await results_of(client, reply.session)).values()
    system = helper.model.requests[0].system_prompt
    assert system.startswith("Help.") and system.endswith(LINE) and "Be kind" not in system
    assert "Be kind." in loaded.output and loaded.output.endswith("\nscripts/pay.sh")
    assert script.output == "1\techo paid"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("---", "--- ").rstrip(),
        CLEAN.replace("name: refunds\n", ""),
        CLEAN.replace("description: ", "description: >-\n  ").replace(", and", ",\n  and"),
        CLEAN.replace("description: ", "description: |\n  "),
        CLEAN.replace("name: refunds", 'name: "refunds"\nmetadata:\n  version: 1.0\ntags: [a, b]'),
        CLEAN.replace("name: refunds", "name: refunds\nargument-hint: [order] [why]"),
        CLEAN.replace("name: ", "name:\t"),
    ],
)
async def test_skills_load_as_people_save_them(tmp_path, content):
    write(tmp_path, "refunds/SKILL.md", content)
    skills = Skills(tmp_path)
    assert (await listed(skills), skills.problems) == ([LINE], [])
    assert skills.load_skill("refunds") == "# Steps\nBe kind."


async def test_skills_load_as_people_publish_them(tmp_path):
    root = tmp_path / "skills"
    write(
        root,
        "repo/skills/a/SKILL.md",
        "---\nname: PDF Tools\ndescription: Use when: it is\n  a PDF\n---",
    )
    write(root, "b/skill.md", "---\nname: 2048\ndescription: no\n---\nrule\n\n---\nmore")
    write(root, "b/templates/SKILL.md", "a template, and not a skill")
    write(root, "node_modules/c/SKILL.md")
    (root / "linked").symlink_to(write(tmp_path, "store/refunds/SKILL.md").parent)
    skills = Skills(root)
    assert await listed(skills) == ["- 2048: no", LINE, "- PDF Tools: Use when: it is a PDF"]
    assert skills.problems == [] and skills.load_skill("2048").startswith("rule\n\n---\nmore")
    assert Skills(root / "b").names == ["2048"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# Only a body", "no front matter"),
        ("---\nname: x\n", "no front matter"),
        ("---\nname: x\n---\n", "no description"),
        ("---\ndescription: 'open\n---\n", "not YAML"),
        ("---\ndescription:\n  - a\n---\n", "a list or a mapping"),
        ('---\ndescription: "\\UFFFFFFFF"\n---\n', "not YAML"),
        (CLEAN.encode("cp1252"), "not valid UTF-8"),
        (CLEAN + "x" * 2**20, "over 1 MB"),
        (CLEAN, "has the name 'refunds'"),
    ],
    ids=range(9),
)
def test_a_broken_skill_is_named_and_the_others_load(tmp_path, content, cause):
    write(tmp_path, "good/SKILL.md")
    file = write(tmp_path, "wrong/SKILL.md", content)
    skills = Skills(tmp_path)
    [problem] = skills.problems
    assert skills.names == ["refunds"] and problem.startswith(str(file)) and cause in problem


def test_a_skill_cannot_read_outside_its_folder(tmp_path):
    secret = write(tmp_path, "secret.md", CLEAN.replace("refunds", "secret"))
    folder = write(tmp_path, "skills/refunds/SKILL.md").parent
    (folder / "link").symlink_to(secret)
    (folder / "up").symlink_to(tmp_path)
    os.mkfifo(folder / "pipe")
    (tmp_path / "skills/thief").mkdir()
    (tmp_path / "skills/thief/SKILL.md").symlink_to(secret)
    skills, ctx = Skills(tmp_path / "skills"), ToolContext(working_directories=(tmp_path,))
    assert skills.names == ["refunds"] and "leaves its folder" in skills.problems[0]
    for path in ["../../secret.md", str(secret), "link", "up/secret.md", "~/x", "a\0b"]:
        with pytest.raises(ToolError, match="outside the skill's folder"):
            skills.read_skill_file(ctx, "refunds", path)
    with pytest.raises(ToolError, match="not a regular file"):
        skills.read_skill_file(ctx, "refunds", "pipe")
    with pytest.raises(ToolError, match="The skills are refunds"):
        skills.load_skill("../thief")
    assert "link" not in skills.load_skill("refunds")


def test_a_wrong_directory_is_named(tmp_path):
    with pytest.raises(ConfigurationError, match="nowhere is not a directory"):
        Skills(tmp_path / "nowhere")
    assert "no folder with a SKILL.md" in Skills(tmp_path).problems[0]


async def test_a_toolset_of_ones_own_sees_the_reply(world):
    wipe = recorder("wipe", permission="allow")

    class ForAdmins(Toolset):
        async def tools_for(self, ctx):
            return [wipe] if ctx.owner == "root" else []

        async def instructions(self, ctx):
            return f"You serve {ctx.owner}."

    async with world.serve(helper := agent(call("wipe"), "ok", tools=[ForAdmins()])) as client:
        for owner in ("root", "guest"):
            await (await client.start("helper", "go", owner=owner)).result()
            assert helper.model.requests[-1].system_prompt == f"You serve {owner}."
    assert wipe.runs == [""]


@pytest.mark.parametrize(
    "description",
    [
        "\n  Use when: a refund is due",
        " \n  Use when: a refund\n  is due",
        "\n\n  Use when: a\n\n  refund is due",
        " Use when: a refund\n\n  is due",
        '\n  "Use when: a refund is due"',
        " >-\n  Use when: a refund\n  is due",
    ],
)
@pytest.mark.parametrize("more", ["", "metadata:\n  a: b\nhint: Say: hello\ntools:\n  - a\n"])
async def test_a_description_with_a_colon_may_begin_on_any_line(tmp_path, description, more):
    write(tmp_path, "a/SKILL.md", f"---\ndescription:{description}\n{more}name: refunds\n---\n")
    assert await listed(Skills(tmp_path)) == ["- refunds: Use when: a refund is due"]


@pytest.mark.parametrize(
    ("value", "is_offered"),
    [("true", False), ('"True"', False), ("yes # it pays", False), ("false # safe", True)],
)
@pytest.mark.parametrize("description", ["Pays.", "Use when: paying"])
async def test_a_skill_that_is_for_people_is_kept_from_the_model(
    tmp_path, value, is_offered, description
):
    write(tmp_path, "refunds/SKILL.md")
    head = f"description: {description}\ndisable-model-invocation: {value}"
    write(tmp_path, "pay/SKILL.md", f"---\n{head}\n---\nPay them all.")
    skills = Skills(tmp_path)
    assert ("pay" in skills.names) == is_offered and not skills.problems
    if not is_offered:
        assert (await listed(skills), skills.withheld) == ([LINE], ["pay"])
        with pytest.raises(ToolError, match="no skill 'pay'"):
            skills.load_skill("pay")
        with pytest.raises(ToolError, match="no skill 'pay'"):
            skills.read_skill_file(ToolContext(), "pay", "SKILL.md")


def test_a_skill_that_is_withheld_later_no_longer_loads(tmp_path):
    file = write(tmp_path, "refunds/SKILL.md")
    skills = Skills(tmp_path)
    file.write_text(CLEAN.replace("name:", "disable-model-invocation: true\nname:"))
    with pytest.raises(ToolError, match="only for people"):
        skills.load_skill("refunds")
