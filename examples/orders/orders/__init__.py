"""Two MCP servers over one orders database: `support` reads, and `cancel` writes."""
