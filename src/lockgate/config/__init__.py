"""lockgate.toml, its variables, and every limit."""
