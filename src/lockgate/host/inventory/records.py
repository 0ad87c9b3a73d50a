"""What the host keeps in the store about servers.

Each key starts with the server's own (`Declared.key`). An *owner* is whose credentials are in
use: a user for a `per_user` server, and otherwise "".
"""

from msgspec import Struct, field

from lockgate.config.schema import Agent
from lockgate.model.entry import Entry
from lockgate.model.permissions import Permissions
from lockgate.model.pin import Definitions, Pin
from lockgate.model.server import Declared, Failure, Handshake
from lockgate.protocol.wire import Json
from lockgate.store import Table
from lockgate.upstream.peer import Hello


class LastListing(Struct, frozen=True, omit_defaults=True):
    """What a server last listed to one owner."""

    handshake: Handshake
    digests: dict[str, str]
    held: Definitions = field(default_factory=dict)  # Those that were not approved at the time.
    broken: dict[str, str] = field(default_factory=dict)  # Those that nobody can use, and why.
    client: Hello | None = None  # Behind `lockgate wrap`, so that a review can list as it did.
    process: str = ""  # Whose connection listed it, if a new connection might list something else.
    reviewed: tuple["LastListing", ...] = ()  # A wrapped server's, for each client of its review.


class Health(Struct, frozen=True):
    """The last failure to reach a server. A success removes it."""

    failure: Failure
    at: float
    retry_at: float = 0  # When the breaker's cooldown ends.


class EarlyGrants(Struct, frozen=True):
    """What a person granted a server that has yet to be approved."""

    launch: str | None  # See Pin.launch. They are for nothing else that takes its name.
    permissions: Permissions | None  # None: it is to run without a sandbox.


class ResourceList(Struct, frozen=True):
    items: list[Json]


PINS = Table("pin", Pin, announce=True)
EARLY_GRANTS = Table("early_grants", EarlyGrants)
SEEN = Table("seen", LastListing, announce=True)  # By "KEY/OWNER".
HEALTH = Table("health", Health, announce=True)  # By "KEY/OWNER".
# A TLS key or a signature that differed from the pin. Only a new pin removes it.
DRIFT = Table("drift", Failure, announce=True)
# The TLS keys that were pinned when it drifted. A lockfile with other keys is a new pin too.
DRIFTED_FROM = Table("drifted_from", tuple[str, ...])
# So that listing resources starts no local server. By "KEY/USER", or "KEY/" for a public list.
RESOURCES = Table("resources", ResourceList)

# Made in the console, by name.
ENTRIES = Table("entry", Entry, announce=True)
AGENTS = Table("agent", Agent, announce=True)
# Found by a discovery cycle, by "CONFIG_FILE\nNAME".
FOUND = Table("found", Declared, announce=True)
