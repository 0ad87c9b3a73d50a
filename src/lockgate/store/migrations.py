"""The schema, as the steps that build it. A released step never changes: add another.

Processes of the previous version go on using a store that a newer one has migrated. So a step only
adds (a table, an index, a column with a default), and every statement names its columns.
"""

from lockgate.protocol.errors import ConfigError
from lockgate.store.database import Connection

_TYPES = {
    "sqlite": {"bytes": "BLOB", "id": "INTEGER PRIMARY KEY"},
    "postgres": {"bytes": "BYTEA", "id": "BIGINT PRIMARY KEY"},
}

_FIRST = """
    CREATE TABLE root_key (wrapped {bytes} NOT NULL);

    CREATE TABLE records (
        kind TEXT NOT NULL, key {bytes} NOT NULL, value {bytes} NOT NULL, expires DOUBLE PRECISION,
        PRIMARY KEY (kind, key));
    CREATE INDEX records_by_expiry ON records (expires) WHERE expires IS NOT NULL;

    CREATE TABLE events (
        id {id}, time DOUBLE PRECISION NOT NULL, origin TEXT NOT NULL, body {bytes} NOT NULL);

    CREATE TABLE audit (
        id {id}, writer TEXT NOT NULL, shown INTEGER NOT NULL,
        time DOUBLE PRECISION NOT NULL, speed INTEGER NOT NULL, intent BIGINT, run BIGINT,
        kind BIGINT, caller BIGINT, agent BIGINT, server BIGINT, tool BIGINT, outcome BIGINT,
        marks BIGINT NOT NULL, mac {bytes} NOT NULL, body TEXT NOT NULL);
    CREATE INDEX audit_by_run ON audit (run, shown, id, marks);
    CREATE INDEX audit_open_intents ON audit (writer, shown, intent)
        WHERE shown = 1 AND intent IS NOT NULL;

    CREATE TABLE audit_chains (
        writer TEXT PRIMARY KEY, anchor {bytes} NOT NULL, head {bytes} NOT NULL,
        last_id BIGINT NOT NULL, batched BIGINT NOT NULL);

    CREATE TABLE audit_totals (
        span INTEGER NOT NULL, start BIGINT NOT NULL, speed INTEGER NOT NULL,
        first_id BIGINT NOT NULL, last_id BIGINT NOT NULL,
        calls BIGINT NOT NULL, errors BIGINT NOT NULL, refused BIGINT NOT NULL,
        PRIMARY KEY (span, start, speed));

    CREATE TABLE audit_runs (
        run BIGINT NOT NULL, caller BIGINT NOT NULL, agent BIGINT NOT NULL, names TEXT NOT NULL,
        started DOUBLE PRECISION NOT NULL, ended DOUBLE PRECISION NOT NULL, last_id BIGINT NOT NULL,
        calls BIGINT NOT NULL, errors BIGINT NOT NULL, refused BIGINT NOT NULL,
        PRIMARY KEY (run, caller, agent));
    CREATE INDEX audit_runs_by_age ON audit_runs (last_id, caller, agent);
"""
# SQLite's indexes are paid for by the gateway's own CPU, so there `marks` stands in for most.
# A caller's or a server's rows lie all over the file, so their indexes hold what a chart reads.
_FIRST_SQLITE = """
    CREATE INDEX audit_by_caller ON audit (caller, shown, id, marks, time, speed, kind, outcome);
    CREATE INDEX audit_by_server ON audit (server, shown, id, marks, time, speed, kind, outcome);
    CREATE INDEX audit_by_marks ON audit (shown, id, marks);
"""
_FIRST_POSTGRES = """
    CREATE INDEX audit_by_caller ON audit (caller, shown, id, agent, server, tool, outcome);
    CREATE INDEX audit_by_server ON audit (server, shown, id, agent, tool, outcome);
    CREATE INDEX audit_by_tool ON audit (tool, shown, id, agent, outcome);
    CREATE INDEX audit_by_agent ON audit (agent, shown, id, outcome);
    CREATE INDEX audit_by_outcome ON audit (outcome, shown, id);
    CREATE INDEX audit_by_kind ON audit (kind, shown, id);
"""

STEPS = [{"sqlite": _FIRST + _FIRST_SQLITE, "postgres": _FIRST + _FIRST_POSTGRES}]


def migrate(sql: Connection, store_name: str) -> None:
    """Bring the schema up to date. The caller's write transaction makes replicas take turns."""
    sql.execute("CREATE TABLE IF NOT EXISTS lockgate_versions (version INTEGER PRIMARY KEY)")
    [(current,)] = sql.execute("SELECT COALESCE(MAX(version), 0) FROM lockgate_versions")
    if current > len(STEPS):
        raise ConfigError(
            "store_too_new",
            f"The store has version {current}, and this Lockgate reads up to {len(STEPS)}.",
            endpoint=store_name,
            remedy="Upgrade Lockgate, or restore a backup from before the upgrade.",
        )
    for version, step in enumerate(STEPS[current:], current + 1):
        for statement in step[sql.dialect].format_map(_TYPES[sql.dialect]).split(";"):
            if statement.strip():
                sql.execute(statement)
        sql.execute("INSERT INTO lockgate_versions (version) VALUES (?)", version)
