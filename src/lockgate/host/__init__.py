"""Owns the connections and the catalog, and takes every call down one path."""
