"""The pages and their actions. Who may reach which is decided in routes.py."""
