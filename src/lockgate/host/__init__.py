"""The host: it owns the connections and the catalog, and takes every call down one path.

The way in:       servers -> pool -> connecting -> listing -> pins -> catalog   (or reviews)
The way through:  core -> dispatch -> routes -> calls -> consent -> sending
"""
