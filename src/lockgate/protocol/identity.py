"""How Lockgate names itself to clients and servers."""

__version__ = "0.1.0"

IMPLEMENTATION = {"name": "lockgate", "title": "Lockgate", "version": __version__}
