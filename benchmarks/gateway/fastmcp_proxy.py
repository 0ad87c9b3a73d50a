"""FastMCP's proxy at its cheapest: one shared, connected client.

python fastmcp_proxy.py UPSTREAM_URL PORT
"""

import sys

import uvloop
from fastmcp import Client
from fastmcp.server import create_proxy


async def serve(url, port):
    async with Client(url) as client:
        await create_proxy(client).run_http_async(
            host="127.0.0.1",
            port=port,
            json_response=True,
            show_banner=False,
            log_level="error",
            uvicorn_config={"access_log": False},
        )


uvloop.run(serve(sys.argv[1], int(sys.argv[2])))
