"""An OpenAI Agents SDK agent whose tools all come through the Lockgate gateway.

pip install openai-agents
lockgate serve
LOCKGATE_API_KEY=... python agent.py http://127.0.0.1:PORT/mcp MODEL "Where is order SO-000002?"
"""

import asyncio
import os
import sys

from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner
from agents.mcp import MCPServerStreamableHttp
from openai import AsyncOpenAI


async def answer(url: str, model: str, question: str) -> str:
    headers = {"Authorization": f"Bearer {os.environ['LOCKGATE_API_KEY']}"}
    # A local server starts on its first call, which can outlast the SDK's default of 5 seconds.
    gateway = MCPServerStreamableHttp(
        {"url": url, "headers": headers, "timeout": 120}, client_session_timeout_seconds=120
    )
    async with gateway, AsyncOpenAI() as client:
        agent = Agent(
            name="Support",
            instructions="Answer questions about orders. If a call needs approval, say so.",
            model=OpenAIChatCompletionsModel(model, client),
            mcp_servers=[gateway],
        )
        # The SDK's tracing would upload every tool result to OpenAI. Lockgate keeps its own log.
        result = await Runner.run(agent, question, run_config=RunConfig(tracing_disabled=True))
    return str(result.final_output)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    print(asyncio.run(answer(*sys.argv[1:])))
