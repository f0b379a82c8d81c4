import json

from perdure import testing
from tests.replaying.shop import Shop

APP = """
from tests.replaying.shop import Shop

helper = Shop().agent(system_prompt={prompt!r})

def shorter(recorded, replayed):
    print("scoring")
    return len(replayed.text) < len(recorded.text)
"""


async def test_replaying_an_app_that_has_changed_and_exporting_a_case(perdure, world, tmp_path):
    shop, app = Shop(), tmp_path / "changed.py"
    async with world.serve(shop.agent()) as client:
        for text in ("pay a 49", "look 1"):
            await (await client.start("helper", text, session=world.session)).result()

    # It needs no server.
    app.write_text(APP.format(prompt="Round up. Be brief."))
    nowhere = {"TEMPORAL_ADDRESS": "127.0.0.1:9"}
    arguments = ("replay", "changed.py", "--since", "7d", "--score", "shorter")
    ran = await perdure(*arguments, env=nowhere, code=1)
    assert 'Would call pay {"invoice": "a", "euros": 50} in place of' in ran.out
    assert ran.out.splitlines()[-3:] == [
        "2 of 2 replayed: 0 same, 1 wording, 1 effects, 0 incomplete",
        "Cost: $0.4000 as recorded, $0.3000 as replayed",
        "Score: 1, the mean of 1 reply",
    ]

    assert "replayed:" not in ran.err

    (tmp_path / "two.py").write_text(APP.format(prompt="") + 'other = helper.replace(name="other")')
    assert "several agents" in (await perdure("replay", "two.py", "--rules-only", code=2)).err
    ran = await perdure("replay", "two.py", "--rules-only", "--session", world.session, "--json")
    assert ran.json["agent"] == "helper"

    report = (await perdure("replay", "changed.py", "--rules-only", "--json")).json
    assert [row["verdict"] for row in report["results"]] == ["same", "same"]
    assert (await perdure("replays", report["id"], "--json")).json == report
    missing = await perdure("replay", "changed.py", "--session", "absent", code=5)
    assert "There is no session 'absent'" in missing.err

    await perdure("export", world.session, "--case", "cases/refund.json")
    case = tmp_path / "cases" / "refund.json"
    assert json.loads(case.read_text())["perdure_case"] == 1
    rows = await testing.replay(shop.agent(free_below=10), case)
    assert [row.verdict for row in rows] == ["effects", "same"]
