"""Which commands a rule covers. An allow rule is read narrowly, a deny or ask rule broadly."""

import re
from fnmatch import fnmatchcase

from perdure import InputRefused, PermissionRule
from perdure.toolsets.workspace.globs import expand

_EXACT = "="
_BLANK = " \t\n"
# One program and its arguments: no operator, redirection or substitution can hide in these.
_SIMPLE = re.compile(
    r"""(?:
        [^;&|<>()$`\\'"]
        | \\.
        | '[^']*+'
        | "(?:[^$`\\"]|\\.)*+"
    )++""",
    re.VERBOSE,
)
_QUOTING = re.compile(r"""\\\n|[\\'"]""")
_TOKEN = re.compile(r"[;&|]|[^\s;&|<>(){}$`]+")
# A regular expression, or a tool's name around the command, as in `Bash(git push)`.
_FOREIGN = re.compile(r"^\^|\\[sb]|\x00|^\w+\(.+\)$")


def is_malformed(content: str) -> bool:
    try:
        expand(content)
    except InputRefused:
        return True
    return bool(_FOREIGN.search(content.strip(_BLANK)))


def covers(rule: PermissionRule, command: str) -> bool:
    content, command = (rule.rule_content or "").strip(_BLANK), command.strip(_BLANK)
    exact = content.removeprefix(_EXACT)
    is_prefix = exact == content and (content == "*" or content.endswith(" *"))
    wanted = content[:-1] if is_prefix else exact
    if rule.behavior != "allow":
        # Other agents' rules spell the prefix form `git push:*`.
        readings = {wanted, *expand(wanted), *expand(wanted.removesuffix(":*"))}
        return any(_mentions(command, reading) for reading in readings)
    return _begins(command, wanted) if is_prefix else command == wanted


def exactly(command: str) -> str:
    """The content of a rule that allows this command and no other."""
    command = command.strip(_BLANK)
    misread = not command or command.endswith("*") or command.startswith(_EXACT)
    return _EXACT + command if misread else command


def _begins(command: str, prefix: str) -> bool:
    """The prefix ends in a space, so it matches whole words only."""
    is_simple = command.isprintable() and _SIMPLE.fullmatch(command) is not None
    return is_simple and f"{command} ".startswith(prefix)


def _mentions(command: str, phrase: str) -> bool:
    """Whether the words occur in a row anywhere: after `&&` or `sudo`, in `$(…)` or `sh -c '…'`.

    A `*` by itself stands for any number of words.
    """
    words = _words(command)
    ends = list(range(len(words) + 1))  # where a match of the phrase so far can end
    for wanted in _words(phrase):
        if wanted == "*" and ends:
            ends = list(range(ends[0], len(words) + 1))
        else:
            ends = [at + 1 for at in ends if at < len(words) and _is_like(words[at], wanted)]
    return bool(ends)


def _words(text: str) -> list[str]:
    return _TOKEN.findall(_QUOTING.sub("", text))


def _is_like(word: str, wanted: str) -> bool:
    return word == wanted or fnmatchcase(word, wanted) or word.endswith(f"/{wanted}")
