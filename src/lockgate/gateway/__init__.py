"""The front doors: stdio and HTTP, for clients of both eras."""
