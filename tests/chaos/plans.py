"""What the model will do in a session: a list of turns, each a list of calls.

A turn without calls is an answer, and so is every turn past the end.
"""

import json

GATED = {"pay", "ship"}
IDEMPOTENT = {"look", "save"}
AT_MOST_ONCE = {"pay", "ship", "mail", "stamp", "wire"}
EXTERNAL = {"sign"}


def use(tool, id=None, **input):
    return {"tool": tool, "id": id or tool, "input": input}


def write_plan(folder, session, turns):
    (folder / f"{session}.plan").write_text(json.dumps(turns))


def planned_calls(folder, session, turn):
    turns = json.loads((folder / f"{session}.plan").read_text())
    return turns[turn] if turn < len(turns) else []


def random_plan(random, replies):
    tools, turns = sorted(GATED | IDEMPOTENT | AT_MOST_ONCE | EXTERNAL), []
    for _ in range(replies):
        for _ in range(random.randint(1, 3)):
            chosen = enumerate(random.choices(tools, k=random.randint(1, 4)))
            turns.append([_random_call(random, t, f"{t}_{len(turns)}_{n}") for n, t in chosen])
        turns.append([])
    return turns


def _random_call(random, tool, id):
    padding = {"padding": random.choice([0, 4000])} if tool == "look" else {}
    return use(tool, id, seconds=round(random.uniform(0, 0.6), 2), **padding)
