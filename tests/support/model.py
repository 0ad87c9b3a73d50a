"""A scripted model behind OpenAI's Chat Completions API, on loopback."""

import contextlib
import json

from aiohttp import web

from tests.support.issuer import serving

MODEL = "openai-chat:scripted"  # As Pydantic AI names it.


class Model:
    """Plays one step for each request.

    A step is a text to say, a (tool, arguments) to call, a list of such calls, an HTTP status to
    fail with, or a function from the last message's text to one of those.
    """

    def __init__(self, steps):
        self.steps = list(steps)
        self.requests = []
        self.variables = {}  # What points OpenAI's client here.

    @property
    def results(self):
        """What the tools returned, as the model last saw it."""
        return [_text(m) for m in self.requests[-1]["messages"] if m["role"] == "tool"]

    async def handle(self, request):
        assert request.path == "/v1/chat/completions"
        self.requests.append(body := await request.json())
        step = self.steps.pop(0) if self.steps else 400
        if callable(step):
            step = step(_text(body["messages"][-1]))
        if isinstance(step, int):
            return web.json_response({"error": {"message": "The script says no."}}, status=step)
        if isinstance(step, str):
            choice = {"finish_reason": "stop", "message": {"role": "assistant", "content": step}}
        else:
            calls = [
                {
                    "id": f"call_{len(self.requests)}_{n}",
                    "type": "function",
                    "function": {"name": name, "arguments": json.dumps(arguments)},
                }
                for n, (name, arguments) in enumerate(step if isinstance(step, list) else [step])
            ]
            message = {"role": "assistant", "content": None, "tool_calls": calls}
            choice = {"finish_reason": "tool_calls", "message": message}
        return web.json_response(
            {
                "id": f"chatcmpl-{len(self.requests)}",
                "object": "chat.completion",
                "created": 1,
                "model": body["model"],
                "choices": [{"index": 0, **choice}],
                "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
            }
        )


def _text(message):
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


@contextlib.asynccontextmanager
async def scripted(*steps):
    model = Model(steps)
    async with serving(model.handle) as origin:
        model.variables = {"OPENAI_BASE_URL": f"{origin}/v1", "OPENAI_API_KEY": "unused"}
        yield model
