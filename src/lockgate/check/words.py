"""What names and texts suggest. These are judgements of English, so none makes an error."""

import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")

READS = frozenset(
    """analyse analyze browse calculate check compare compute count describe detect diff discover
    estimate explain fetch find get inspect list load look lookup parse preview query read retrieve
    scan search show suggest summarise summarize validate verify view""".split()  # noqa: SIM905
)
DESTROYS = frozenset(
    "delete destroy drop erase overwrite purge remove terminate truncate wipe".split()  # noqa: SIM905
)
WRITES = DESTROYS | frozenset(
    """append approve assign cancel charge create deploy disable edit enable insert install
    invite modify move pay publish rename restart revoke save send set submit uninstall update
    upload upsert write""".split()  # noqa: SIM905
)
VERBS = (
    READS
    | WRITES
    | frozenset(
        """accept activate add answer apply archive ask attach authorize block book branch build buy
        call capture change checkout choose classify clean clear click clone close comment commit
        complete compress configure confirm connect convert copy crawl decode decrypt detach
        disconnect dismiss do download draft draw echo encode encrypt end evaluate exec execute
        export extract fill filter finish fix follow fork format forward generate grant handle
        import index init invoke join kill launch leave link lock log login logout make manage mark
        match measure merge monitor navigate notify open pause pick ping place plan play poll post
        predict prepare press print process pull push put reject recommend record refresh refund
        register release reload render reopen replace reply report request reserve reset resize
        resolve restore resume retry revert review rotate run scale schedule scrape scroll select
        share sign simulate sort split start stop store subscribe switch sync tag take test toggle
        trace track train transfer transform translate trigger type undo unlock unsubscribe upgrade
        use wait watch""".split()  # noqa: SIM905
    )
)


def words(name: str) -> list[str]:
    """The words of a name in any casing style, in lower case."""
    return [word.lower() for word in _WORD.findall(name)]
