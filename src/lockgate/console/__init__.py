"""The web console: server-rendered pages over the same host as the command line."""
