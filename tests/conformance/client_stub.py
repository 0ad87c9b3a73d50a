"""What the suite starts as "the client": `client_stub.py PORT URL`.

It hands its scenario to the test process, where client.py plays it. Fifty real processes would each
spend seconds importing the SDK.
"""

import json
import os
import socket
import sys

job = {
    "url": sys.argv[2],
    "scenario": os.environ["MCP_CONFORMANCE_SCENARIO"],
    "context": json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}")),
}
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as link:
    link.sendall(json.dumps(job).encode() + b"\n")
    sys.exit(json.loads(link.makefile().readline()))
