import pytest

from perdure.core.errors import InputRefused, ToolError
from perdure.core.safety.permissions import PermissionContext, PermissionRule
from perdure.testing import call as calling
from perdure.toolsets.workspace import permissions
from tests.support.common import agent
from tests.tools.harness import TOOLS, call, use, verdict

INPUTS = {
    "read": {},
    "write": {"content": "new"},
    "edit": {"old_text": "private", "new_text": "new"},
    "glob": {"pattern": "**"},
    "grep": {"pattern": "private"},
}


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "pro[j]ect"
    for name in ("src/a.py", "secrets/key", ".env", "src/.env", "../pro[j]ect-2/file"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("private")
    links = {
        "out": "../pro[j]ect-2",
        "out-file": "../pro[j]ect-2/file",
        "dangling": "../pro[j]ect-2/new",
        "loop": "loop",
        "alias": "secrets",
    }
    for name, target in links.items():
        (root / name).symlink_to(target)
    return root


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize(
    "path",
    [
        "../pro[j]ect-2/file",
        "{outside}/file",
        "out",
        "out/file",
        "out/new/deep",
        "out-file",
        "dangling",
        "out/../pro[j]ect-2/file",
        "missing/../out/file",
        "loop/../out/file",
        "~/file",
    ],
)
async def test_file_tools_stay_inside(root, name, path, monkeypatch):
    outside = root.with_name("pro[j]ect-2")
    monkeypatch.setenv("HOME", str(outside))
    input = INPUTS[name] | {"path": path.format(outside=outside)}
    assert await verdict(TOOLS[name], input, [root], "bypass", allow="**") == "deny"
    with pytest.raises(ToolError, match=r"outside the working directories|loop of links"):
        await use(name, root, **input)
    assert {file.name: file.read_text() for file in outside.iterdir()} == {"file": "private"}


async def test_a_path_that_no_system_opens_is_refused_before_it_is_resolved(root):
    path = "src/../" * 1000 + "src/a.py"
    assert await verdict(TOOLS["read"], {"path": path}, [root]) == "deny"
    with pytest.raises(ToolError, match="over 4096 characters"):
        await use("read", root, path=path)


async def test_searches_pass_over_links_that_lead_out(root):
    (root / "inner").symlink_to("src/a.py")
    files = [".env", "inner", "secrets/key", "src/.env", "src/a.py"]
    assert (await use("glob", root, pattern="**")).text.split() == files
    assert (await use("grep", root, pattern="p")).text.split() == [f"{f}:1:private" for f in files]
    assert (await use("glob", root, pattern="out/*")).text == "[No file matches.]"


@pytest.mark.parametrize("pattern", ["../*", "{src,..}/*", "/x/*"])
async def test_a_pattern_cannot_leave_its_folder(root, pattern):
    with pytest.raises(InputRefused, match="leaves its folder"):
        await use("glob", root, pattern=pattern)


async def test_a_second_directory_is_inside_too(root):
    roots = [root, root.with_name("pro[j]ect-2")]
    assert (await call(TOOLS["read"], {"path": "out-file"}, roots)).text == "1\tprivate"
    assert await verdict(TOOLS["read"], {"path": "out-file"}, roots, deny="./file") == "deny"


async def test_a_rule_covers_a_path_outside_its_own_agents_directories(root):
    """A sub-agent may work where its parent does not."""
    file, context = root / "secrets/key", PermissionContext("default", (root / "src",))
    rule = PermissionRule(tool_name="read", rule_content=f"{root}/secrets", behavior="deny")
    assert TOOLS["read"].match_rule(rule, {"path": str(file)}, context)


async def test_a_parents_rule_judges_the_file_that_a_sub_agent_means(world, root):
    def report(request):
        return request.messages[-1].content[-1].text

    child = agent(
        calling("read", path="key"),
        report,
        name="child",
        tools=[TOOLS["read"]],
        working_directories=[root / "secrets"],
    )
    rule = PermissionRule(tool_name="read", rule_content="secrets/key", behavior="deny")
    parent = agent(
        calling("child", task="Read."),
        report,
        tools=[child.as_tool()],
        working_directories=[root],
        mode="bypass",
        rules=[rule],
    )
    async with world.serve(parent) as client:
        assert "denied" in (await (await client.start("helper", "go")).result()).text


@pytest.mark.parametrize("name", ["write", "edit"])
def test_a_change_is_about_its_resolved_path(root, name):
    context = PermissionContext("default", (root,))
    paths = ["secrets/key", "alias/key", "./src/../secrets/key", str(root / "secrets/key"), ".env"]
    subjects = [TOOLS[name].subject_of({"path": path}, context) for path in paths]
    assert subjects == [str(root / "secrets/key")] * 4 + [str(root / ".env")]


@pytest.mark.parametrize("name", TOOLS)
async def test_no_working_directory(name):
    input = {"command": "true"} if name == "shell" else INPUTS[name] | {"path": "a"}
    assert await verdict(TOOLS[name], input, mode="bypass", allow="a") == "deny"
    with pytest.raises(ToolError, match="working_directories="):
        await call(TOOLS[name], input)


@pytest.mark.parametrize(
    ("mode", "reading", "changing", "shell"),
    [
        ("default", "allow", "ask", "ask"),
        ("accept_edits", "allow", "allow", "ask"),
        ("explore", "allow", "deny", "deny"),
        ("bypass", "allow", "allow", "allow"),
        ("dont_ask", "allow", "deny", "deny"),
    ],
)
async def test_modes(root, mode, reading, changing, shell):
    for name, input in INPUTS.items():
        expected = changing if name in ("write", "edit") else reading
        assert await verdict(TOOLS[name], input | {"path": "src/a.py"}, [root], mode) == expected
    assert await verdict(TOOLS["shell"], {"command": "ls"}, [root], mode) == shell


@pytest.mark.parametrize("path", [".git/hooks/pre-commit", ".perdure/store.db"])
async def test_a_change_to_the_files_of_git_or_perdure_is_asked_about(root, path):
    input = {"path": path, "content": ""}
    assert await verdict(TOOLS["write"], input, [root], "accept_edits", allow="**") == "ask"


@pytest.mark.parametrize(
    ("rule", "path", "denied"),
    [
        ("secrets/**", "./src/../secrets/key", True),
        ("secrets/**", "alias/key", True),
        ("secrets/**", "SECRETS/key", True),
        ("secrets/**", "secrets/new/deep", True),
        ("secrets/", "secrets/key", True),
        ("secrets", "secrets/key", True),
        ("alias/**", "secrets/key", True),
        ("alias", "secrets/key", True),
        (".env", "src/.env", True),
        ("*.{pem,py}", "src/a.py", True),
        (" .env\n", "src/.env", True),
        ("/secrets/**", "secrets/key", True),
        ("{.env, secrets}", "secrets/key", True),
        ("app/[id]/**", "app/[id]/page.tsx", True),
        ("app/[id]/**", "src/a.py", False),
        ("/etc/**", "src/a.py", False),
        ("$id.tsx", "src/a.py", False),
        ("[[]*[{]", "src/a.py", False),
        ("./.env", "src/.env", False),
        ("secrets/**", "secrets-2/key", False),
        (".env", "src/a.py", False),
    ],
)
async def test_deny_rules(root, rule, path, denied):
    for name in ("read", "write", "edit"):
        input = INPUTS[name] | {"path": path}
        answer = await verdict(TOOLS[name], input, [root], "bypass", deny=rule)
        assert answer == ("deny" if denied else "allow")


@pytest.mark.parametrize(
    "rule",
    [
        *("*.{pem,key", "{.env}", "[abc", " ", "a\0", "secrets\\key", "!src/**", "{a,b}" * 9),
        *(".env, *.pem", ".env|*.pem", ".env\n*.pem", r"^.*\.env$", "Read(.env)", "$HOME/.ssh"),
    ],
)
async def test_a_malformed_rule_for_files_covers_every_call(root, rule):
    for name, input in INPUTS.items():
        input = input | {"path": "src/a.py"}
        assert await verdict(TOOLS[name], input, [root], "bypass", deny=rule) == "deny"
        assert await verdict(TOOLS[name], input, [root], "bypass", ask=rule) == "ask"


@pytest.mark.parametrize(
    ("rule", "path", "allowed"),
    [
        ("src/**", "src/new/b.py", True),
        ("src/", "src/a.py", True),
        ("*.md", "src/a.md", True),
        ("*.md", "a.md/b.py", False),
        ("src/*", "src/new/b.py", False),
        ("src/**", "src/../.env", False),
        ("src/**", "SRC/a.py", False),
        ("/src/**", "src/a.py", False),
        ("*.{py,md", "src/a.py", False),
        ("alias/**", "alias/key", False),
    ],
)
async def test_allow_rules(root, rule, path, allowed):
    answer = await verdict(TOOLS["write"], {"path": path, "content": ""}, [root], allow=rule)
    assert answer == ("allow" if allowed else "ask")


async def test_a_rule_covers_a_search_that_would_reach_its_files(root, monkeypatch):
    async def grep(**input):
        return await verdict(TOOLS["grep"], {"pattern": "x", **input}, [root], deny="secrets/**")

    assert await grep() == "deny"
    assert await grep(glob="*.py") == await grep(path="src") == "allow"
    (root / "src/b.py").symlink_to("../secrets/key")
    assert await grep(glob="*.py") == await grep(path="src") == "deny"
    assert await grep(glob="*.md") == "allow"
    monkeypatch.setattr(permissions, "_LOOKAHEAD_SECONDS", -1)
    assert await grep(glob="*.md") == "deny"


@pytest.mark.parametrize(("path", "other"), [("*", "b"), ("{a,b}", "a"), ("a", "src/a")])
async def test_always_allow_covers_one_file(root, path, other):
    tool, input = TOOLS["write"], {"path": path, "content": ""}
    [rule] = tool.suggested_rules(input, PermissionContext("default", (root,)))
    assert await verdict(tool, input, [root], allow=rule.rule_content) == "allow"
    assert await verdict(tool, input | {"path": other}, [root], allow=rule.rule_content) == "ask"


async def shell_verdict(root, command, **options):
    return await verdict(TOOLS["shell"], {"command": command}, [root], **options)


@pytest.mark.parametrize("rule", ["git status", "git status *"])
@pytest.mark.parametrize(
    "tail",
    [
        *("; rm x", " && x", " || x", " | x", " & x", "\nx", " \nx", " \rx", " > x", " < x"),
        *(" $(x)", " `x`", ' "$(x)"', ' "`x`"', " <(x)", " ${a@P}", "x", " '", " \\"),
        *(" \\'; x; \\'", ' "\'"; x; "\'"', " '\\'; x #'", " # '\nx\n'", ' "\\\\"; x #"'),
    ],
)
async def test_an_allow_rule_lets_nothing_ride_along(root, rule, tail):
    assert await shell_verdict(root, "git status", allow=rule) == "allow"
    assert await shell_verdict(root, "git status" + tail, allow=rule) == "ask"


@pytest.mark.parametrize("tail", ["-3", "--grep='a; $b'", '--format="%h | %s"', "HEAD@{1} *.py"])
async def test_only_the_prefix_form_takes_arguments(root, tail):
    assert await shell_verdict(root, f"git log {tail}", allow="git log *") == "allow"
    assert await shell_verdict(root, f"git log {tail}", allow="git log") == "ask"
    assert await shell_verdict(root, f"A=1 git log {tail}", allow="git log *") == "ask"


@pytest.mark.parametrize("rule", ["git push", "git push *", "git push:*", "git {push,pull}"])
@pytest.mark.parametrize(
    "command",
    [
        *("git push", "git  push -f", "a; git push", "a&&git push", "a\ngit push", "(git push)"),
        *('a "$(git push)"', "a `git push`", "A=1 sudo git push", "sh -c 'git push'"),
        *("/usr/bin/git push", "g'i't \\push", "git \\\n push", "git push>log"),
    ],
)
async def test_deny_and_ask_rules_match_any_part(root, rule, command):
    assert await shell_verdict(root, command, mode="bypass", deny=rule) == "deny"
    assert await shell_verdict(root, command, mode="bypass", ask=rule) == "ask"
    assert await shell_verdict(root, command.replace("push", "pushy"), deny=rule) == "ask"


@pytest.mark.parametrize("middle", ["", "-C", "-C . --no-pager"])
async def test_a_star_in_a_deny_rule_stands_for_any_number_of_words(root, middle):
    assert await shell_verdict(root, f"git {middle} push", deny="git * push") == "deny"
    assert await shell_verdict(root, f"push {middle} git", deny="git * push") == "ask"


@pytest.mark.parametrize("rule", ["^git push", r"git\s+push", "Bash(git push)", "a\0", " ", "()"])
async def test_a_malformed_rule_for_commands_covers_every_call_and_allows_none(root, rule):
    assert await shell_verdict(root, "git push", mode="bypass", deny=rule) == "deny"
    assert await shell_verdict(root, "git push", allow=rule) == "ask"


@pytest.mark.parametrize(
    ("command", "other"),
    [("rm *", "rm -r src"), ("*", "ls"), ("=ls", "ls"), ("a && b", "a"), ("ls", "ls -l")],
)
async def test_always_allow_covers_one_command(root, command, other):
    context = PermissionContext("default", (root,))
    [rule] = TOOLS["shell"].suggested_rules({"command": command}, context)
    assert await shell_verdict(root, command, allow=rule.rule_content) == "allow"
    assert await shell_verdict(root, other, allow=rule.rule_content) == "ask"


@pytest.mark.parametrize(
    ("name", "input"),
    [("shell", {"command": " \n"}), ("read", {"path": "a\0"}), ("read", {"path": "\ud800"})],
)
def test_unusable_input_is_refused(name, input):
    with pytest.raises(InputRefused):
        TOOLS[name].validate(input)
