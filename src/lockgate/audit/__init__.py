"""The audit log: written in batches, chained under a key, and quick to search."""

from lockgate.audit.chain import Fault, Head, Verdict
from lockgate.audit.log import AuditLog
from lockgate.audit.queries import Filter

__all__ = ["AuditLog", "Fault", "Filter", "Head", "Verdict"]
