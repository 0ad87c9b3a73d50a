"""The tools of twelve real servers, listed once and kept in .cache/.

Each server runs without a network (`unshare`, so Linux), with placeholder credentials and an empty
home folder. No tool is called.
"""

import asyncio
import json
import os
import subprocess
import tempfile
from pathlib import Path

CACHE = Path(__file__).parents[1] / ".cache" / "search"
OFFICIAL = "@modelcontextprotocol/server"
# name: (npm package, its command, the variables without which it will not start)
SERVERS = {
    "brave": (f"{OFFICIAL}-brave-search@0.6.2", "mcp-server-brave-search", "BRAVE_API_KEY"),
    "browser": ("@playwright/mcp@0.0.83", "playwright-mcp", ""),
    "files": (f"{OFFICIAL}-filesystem@2026.8.31", "mcp-server-filesystem .", ""),
    "firecrawl": ("firecrawl-mcp@3.26.0", "firecrawl-mcp", "FIRECRAWL_API_KEY"),
    "github": (f"{OFFICIAL}-github@2025.4.8", "mcp-server-github", ""),
    "gitlab": ("@zereight/mcp-gitlab@2.1.64", "mcp-gitlab", "GITLAB_PERSONAL_ACCESS_TOKEN"),
    "kubernetes": ("mcp-server-kubernetes@4.1.7", "mcp-server-kubernetes", ""),
    "maps": (f"{OFFICIAL}-google-maps@0.6.2", "mcp-server-google-maps", "GOOGLE_MAPS_API_KEY"),
    "memory": (f"{OFFICIAL}-memory@2026.8.31", "mcp-server-memory", ""),
    "notion": ("@notionhq/notion-mcp-server@2.5.2", "notion-mcp-server", ""),
    "slack": (f"{OFFICIAL}-slack@2025.4.25", "mcp-server-slack", "SLACK_BOT_TOKEN SLACK_TEAM_ID"),
    "tavily": ("tavily-mcp@0.2.22", "tavily-mcp", "TAVILY_API_KEY"),
}


def load():
    """{server: {"instructions": text, "tools": [definition]}}"""
    if not (listed := CACHE / "tools.json").exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        if not (CACHE / "node_modules").exists():
            packages = [package for package, _, _ in SERVERS.values()]
            install = ["npm", "install", "--ignore-scripts", "--prefix", CACHE, *packages]
            subprocess.run(install, check=True)
        servers = {name: asyncio.run(_list(*rest)) for name, (_, *rest) in SERVERS.items()}
        listed.write_text(json.dumps(servers))
    return json.loads(listed.read_text())


async def _list(command, variables):
    from mcp import Client, StdioServerParameters

    program, *arguments = command.split()
    with tempfile.TemporaryDirectory() as home:
        server = StdioServerParameters(
            command="unshare",
            args=["--map-root-user", "--net", f"{CACHE}/node_modules/.bin/{program}", *arguments],
            env={"PATH": os.environ["PATH"], "HOME": home}
            | dict.fromkeys(variables.split(), "placeholder"),
            cwd=home,
        )
        async with asyncio.timeout(120), Client(server, mode="legacy") as client:
            tools = (await client.list_tools()).tools
            return {
                "instructions": client.instructions or "",
                "tools": [tool.model_dump(by_alias=True, exclude_none=True) for tool in tools],
            }
