"""The host: it owns the connections and the catalog, and takes every call down one path.

The way in:       servers -> pool -> listing -> pins -> catalog       (approval, for a person)
The way through:  core -> tools, prompts, resources -> calls -> consent -> sending
"""
