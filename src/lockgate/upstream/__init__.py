"""Talking to one MCP server, whatever its transport and era.

A Connection does the handshake over a Transport (stdio, Streamable HTTP or HTTP+SSE). Its
Multiplexer matches responses to the Calls in flight. The Channel holds the state that they share.
"""

from lockgate.upstream.call import RequestOptions
from lockgate.upstream.connection import Connection, Listing
from lockgate.upstream.handshake import Handshaker
from lockgate.upstream.peer import Hello, Peer
from lockgate.upstream.remote import Throttled

__all__ = ["Connection", "Handshaker", "Hello", "Listing", "Peer", "RequestOptions", "Throttled"]
