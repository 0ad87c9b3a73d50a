"""Finding servers: in config files, registries, well-known documents and pastes."""
