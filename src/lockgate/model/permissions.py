"""What a confined server may use."""

from msgspec import Struct

from lockgate.protocol import lazy

# What can be granted. Lockgate's own variables hold its keys.
VARIABLE = lazy.regex(r"(?!LOCKGATE_)[A-Za-z_][A-Za-z0-9_]*")


class Permissions(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """In a pin and in the lockfile: what a person granted, on top of what the entry names. There a
    folder is absolute, or starts with "~" or with "." for the project.

    In a target, `network` also holds the hosts that the entry names.
    """

    write: tuple[str, ...] = ()  # Folders and files that it may read and change.
    read: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()  # Names only.
    # The hosts that it may reach. True: no limit. False: none, and nobody is asked.
    network: bool | tuple[str, ...] = ()
