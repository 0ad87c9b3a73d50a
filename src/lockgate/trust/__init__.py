"""Decides whether a server is still what was approved. No I/O."""
