"""The only HTTP client: the address guard, redirect rules, TLS pins and size caps live here.

It is a small HTTP/1.1 client of our own, because a general one costs more CPU than the rest of a
relayed call, and offers no moment between the TLS handshake and the first byte of the request.
"""
