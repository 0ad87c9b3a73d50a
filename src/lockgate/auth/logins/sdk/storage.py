"""The SDK's records, kept in Lockgate's store."""

import time

from mcp.client.oauth import StoreKey

from lockgate.auth.logins.records import FLOWS, TOKENS
from lockgate.store import Store, Table, Tx


class Storage:
    """An `OAuthStore` for one slot.

    A registration that has no tokens yet is not kept. A provider that has forgotten a client shows
    an error page and never calls back, so the next attempt must not use the same one.
    """

    def __init__(self, store: Store, slot: str) -> None:
        self._store = store
        self._slot = slot

    async def get(self, key: StoreKey, /) -> str | None:
        return None if key.kind == "registration" else await self._store.get(*self._place(key))

    async def compare_and_set(
        self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        table, name = self._place(key)

        def swap(tx: Tx) -> bool:
            if tx.get(table, name) != expected:
                return False
            if value is None:
                tx.delete(table, name)
            else:
                tx.put(table, name, value, expires=None if ttl is None else time.time() + ttl)
            return True

        return key.kind == "registration" or await self._store.write(swap)

    def _place(self, key: StoreKey) -> tuple[Table[str], str]:
        return (TOKENS, self._slot) if key.kind in ("tokens", "grant_tokens") else (FLOWS, str(key))
