"""A turn with all that a provider adds to text, and that turn as events and as blocks."""

from perdure import Citation, DataBlock, DataSource, ProviderToolBlock
from perdure import events as ev
from perdure.core.turns.chunks import Charge
from perdure.core.turns.model_turn import Turn
from perdure.models import TextChunk

PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJ"
    "RU5ErkJggg=="
)
MARKUP = "<img src=x onerror=alert(1)>"
SEARCH = ProviderToolBlock(id="search", name="web_search", input='{"query": "tides"}')
FOUND = SEARCH.but(
    output=f"Two pages {MARKUP}", state="success", fee=0.01, extras={"test": "container-7"}
)
TABLE = Citation(title="Tide table", url="https://tides.example/brest", quote="High water 12:04")
TRAP = Citation(title=f"Trap {MARKUP}", url="javascript:alert(1)")
CHART = DataBlock(name="chart.png", source=DataSource(media_type="image/png", data=PNG))
DRAWING = DataBlock.from_bytes(b"<svg onload='alert(1)'/>", "image/svg+xml", "drawing.svg")
REMOTE = DataBlock.from_url("https://files.example/plot.png", "image/png")

SEARCHING = [TextChunk("Let me look.", "remark", commentary=True), SEARCH]
ANSWERING = [
    FOUND,
    TextChunk("🌊 High tide is **at ", "a"),
    TextChunk("noon**", "b", citations=[TABLE]),
    TextChunk(" today.", "c", citations=[TRAP, TABLE]),
    CHART,
    DRAWING,
    REMOTE,
]
RESEARCH = [*SEARCHING, *ANSWERING]
ANSWER = "🌊 High tide is **at noon** today."


def streamed(chunks):
    """The events of a reply whose only turn has these chunks, and that turn's stored blocks."""
    turn = Turn()
    events = [ev.ReplyStart(session_id="s", name="a"), ev.ModelCallStart(model_name="m", attempt=1)]
    events += [event for chunk in chunks for event in turn.add(chunk)]
    events += turn.end(charges=[Charge(model="m", cost=0.02)])
    return [one.but(offset=at, reply_id="r1") for at, one in enumerate(events, 1)], turn.blocks()
