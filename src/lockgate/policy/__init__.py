"""Decides whether a call may run, and what its caller sees. No I/O."""
