"""Talking to one MCP server, whatever its transport and era.

A Connection does the handshake over a Transport (stdio, Streamable HTTP or HTTP+SSE). Its
Multiplexer matches responses to the Calls in flight. The Channel holds the state that they share.
"""
