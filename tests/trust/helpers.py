import ssl

import pytest

from lockgate.protocol.errors import RpcError

CAN_ASK = {"elicitation": {}}
# Every use compares the live definitions with the pin.
EAGER = {"recheck_seconds": 1e-9, "recheck_min_seconds": 1e-9, "recheck_max_seconds": 1e-9}


async def refusal(request):
    """The code with which Lockgate refuses a request, as an error or as an isError result."""
    try:
        result = await request
    except RpcError as error:
        return error.data["code"]
    if not result.get("isError"):
        pytest.fail(f"not refused: {result}")
    return result["_meta"]["lockgate/error"]["code"]


async def tools(client):
    return set(await client.names()) - {"lockgate_status"}


def certified(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(context)
    return context


class Person:
    """Answers a client's questions, and keeps them."""

    def __init__(self, action="accept", **content):
        self.reply = {"action": action, "content": content}
        self.asked = []

    def __call__(self, method, params):
        self.asked.append(params.get("message", method))
        return self.reply
