"""MCP messages, versions, headers, framing and errors. No I/O."""
