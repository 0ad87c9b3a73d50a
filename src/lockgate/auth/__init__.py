"""Credentials towards servers, and the identity of callers."""
