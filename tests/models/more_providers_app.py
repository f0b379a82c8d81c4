"""Agents on Gemini and Bedrock, for a worker that is killed."""

from perdure import Agent, tool
from perdure.models import PydanticAIModel
from tests.models.cloud_servers import NAMES


@tool
def pay(amount: int) -> str:
    """Pay."""
    return f"paid {amount}"


searching = PydanticAIModel(f"google:{NAMES['google']}", tools=["web_search"], prices="google")
google = Agent("google", model=searching, tools=[pay])
bedrock = Agent("bedrock", model=f"bedrock:{NAMES['bedrock']}", tools=[pay])
