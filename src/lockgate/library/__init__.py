"""Lockgate for Python programs. The package `lockgate` exports what is public here."""
