"""A gateway with many users, each with an API key and their own tokens for the server."""

import asyncio
import contextlib
import json
import secrets
import subprocess
import sys
import time
from dataclasses import replace

from benchmarks.gateway import load, peers
from lockgate.auth.keys import ApiKeys
from lockgate.auth.logins.records import TOKENS, slot_of
from lockgate.host.calls import readings
from lockgate.host.core import Core

_AT_ONCE = 16
_SAVING_SECONDS = 5


@contextlib.contextmanager
def signed_in(upstream, count):
    """Gives the gateway, which calls as the last user, and every user's headers."""
    with peers.approved({"s": peers.remote(upstream) | {"per_user": True}}) as (command, env):
        made = subprocess.check_output([sys.executable, "-m", __name__, str(count)], env=env)
        everyone = [{"Authorization": f"Bearer {key}"} for key in json.loads(made)]
        with peers.serving(command, env, everyone[-1]) as gateway:
            yield gateway, everyone


async def call_once(gateway, everyone):
    """Then the gateway has every user's key, tokens and run in memory."""
    waiting = iter(everyone)

    async def work():
        for headers in waiting:
            client = await load.Client.open(replace(gateway, headers=headers))
            await client.call("echo")
            client.transport.close()

    await asyncio.gather(*(work() for _ in range(_AT_ONCE)))


async def pause():
    """Until every run's reading is saved, or that would count as the cost of later calls."""
    await asyncio.sleep(readings.PAUSE_SECONDS + _SAVING_SECONDS)


async def _sign_in(count):
    """Stores what a sign-in in a browser would leave, and prints the users' keys."""
    names = [f"user{number}" for number in range(count)]
    async with Core.open() as core:
        [server], keys = core.servers.values(), ApiKeys(core.store, core.audit)

        def write(tx):
            for name in names:
                tokens = {it: secrets.token_urlsafe(48) for it in ("access_token", "refresh_token")}
                stored = json.dumps({"tokens": tokens | {"issued_at": time.time()}})
                tx.put(TOKENS, slot_of(core.store, server.target, name), stored)

        await core.store.write(write)
        made = await asyncio.gather(*(keys.create(user=name) for name in names))
    print(json.dumps([secret for _, secret in made]))


if __name__ == "__main__":
    asyncio.run(_sign_in(int(sys.argv[1])))
