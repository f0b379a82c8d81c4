"""What the model will do in a session: a list of turns, each a list of calls.

A turn without calls is an answer, and so is every turn past the end.
"""

import json
from contextlib import suppress
from itertools import count

GATED = {"pay", "ship"}
IDEMPOTENT = {"look", "save"}
AT_MOST_ONCE = {"pay", "ship", "mail", "stamp", "wire", "hurry"}
EXTERNAL = {"sign"}
# The root calls the first, which calls the second.
SUB_AGENTS = ("deputy", "clerk")
# `hurry` has a timeout, which would make unknown outcomes on a healthy worker.
_TOOLS = sorted((GATED | IDEMPOTENT | AT_MOST_ONCE | EXTERNAL) - {"hurry"})


def use(tool, id=None, **input):
    return {"tool": tool, "id": id or tool, "input": input}


def write_plan(folder, session, turns):
    (folder / f"{session}.plan").write_text(json.dumps(turns))


def planned_calls(folder, session, turn):
    turns = json.loads((folder / f"{session}.plan").read_text())
    return turns[turn] if turn < len(turns) else []


def take_plan(folder, session, task):
    """A sub-agent's task is the name of its plan, which its later turns find by their session."""
    with suppress(FileExistsError):
        (folder / f"{session}.plan").symlink_to(f"{task}.plan")


def write_random_plan(folder, session, random, replies):
    """And those of the session's sub-agents."""
    numbers = count()

    def write(name, replies, depth):
        turns = []
        for _ in range(replies):
            turns += [calls(depth) for _ in range(random.randint(1, 2 if depth else 3))]
            turns.append([])
        write_plan(folder, name, turns)

    def calls(depth):
        tools = random.choices(_TOOLS, k=random.randint(1, 3 if depth else 4))
        if depth < len(SUB_AGENTS) and random.random() < (0.4 if depth else 0.2):
            tools[1:] = [SUB_AGENTS[depth]] * random.randint(1, 2)
            random.shuffle(tools)
        return [one_call(tool, f"{tool}_{next(numbers)}", depth) for tool in tools]

    def one_call(tool, id, depth):
        if tool in SUB_AGENTS:
            write(task := f"{session}-{id}", 1, depth + 1)
            return use(tool, id, task=task)
        padding = {"padding": random.choice([0, 4000])} if tool == "look" else {}
        return use(tool, id, seconds=round(random.uniform(0, 0.6), 2), **padding)

    write(session, replies, 0)
