"""What the support server asks of the database, and the shape of the answers."""

import base64
import re
from datetime import UTC, date, datetime, time
from typing import Annotated, Any, Literal

from mcp.server.mcpserver.exceptions import ToolError
from pydantic import AfterValidator, AwareDatetime, BaseModel, Field

from orders.database import Query

MAX_ITEMS = 50
NUMBER = "SO-[0-9]{6}"
_SUMMARY = "number, email, customer, status, placed_at, total_cents, currency"

Status = Literal["pending", "paid", "shipped", "delivered", "cancelled"]
Number = Annotated[
    str, Field(pattern=f"^{NUMBER}$", description="The order's number, such as SO-000123.")
]


class Summary(BaseModel):
    number: str
    email: str
    customer: str
    status: Status
    placed_at: Annotated[AwareDatetime, AfterValidator(lambda moment: moment.astimezone(UTC))]
    total_cents: int
    currency: str


class Page(BaseModel):
    orders: list[Summary]
    next_cursor: str | None = Field(description="Null on the last page.")


class Item(BaseModel):
    product: str
    quantity: int
    price_cents: int


class Order(Summary):
    items: list[Item]
    items_cut: bool = Field(description=f"True if the order has more than these {MAX_ITEMS}.")


def no_such_order(number: str) -> ToolError:
    return ToolError(f"There is no order {number}. Find it with search_orders and an email.")


async def search(
    query: Query,
    *,
    email: str | None,
    status: Status | None,
    start: date | None,
    end: date | None,
    limit: int,
    cursor: str | None,
) -> Page:
    if start and end and start >= end:
        raise ToolError("placed_before is exclusive: for one day's orders, give the day after.")
    filters: dict[str, tuple[Any, ...] | None] = {
        "email = %s": (email.lower(),) if email else None,
        "status = %s": (status,) if status else None,
        "placed_at >= %s": (datetime.combine(start, time(), UTC),) if start else None,
        "placed_at < %s": (datetime.combine(end, time(), UTC),) if end else None,
        # The number breaks ties, so no order repeats or is skipped while others are inserted.
        "(placed_at, number) < (%s, %s)": _position(cursor) if cursor else None,
    }
    used = {clause: values for clause, values in filters.items() if values}
    rows = await query(
        f"SELECT {_SUMMARY} FROM support_orders WHERE {' AND '.join(used) or 'TRUE'}"
        " ORDER BY placed_at DESC, number DESC LIMIT %s",
        [*(value for values in used.values() for value in values), limit + 1],
    )
    orders = [Summary(**row) for row in rows[:limit]]
    return Page(orders=orders, next_cursor=_cursor(orders[-1]) if len(rows) > limit else None)


async def get(query: Query, number: str) -> tuple[Order, str | None]:
    """An order, and apart from it the note that its customer wrote."""
    rows = await query(f"SELECT {_SUMMARY}, note FROM support_orders WHERE number = %s", [number])
    if not rows:
        raise no_such_order(number)
    lines = await query(
        "SELECT product, quantity, price_cents FROM support_items WHERE order_number = %s"
        " ORDER BY line LIMIT %s",
        [number, MAX_ITEMS + 1],
    )
    note = rows[0].pop("note")
    items = [Item(**line) for line in lines[:MAX_ITEMS]]
    return Order(**rows[0], items=items, items_cut=len(lines) > MAX_ITEMS), note


def _cursor(last: Summary) -> str:
    # Not signed: it is only a position, among rows that the caller may read anyway.
    position = f"1 {last.placed_at.isoformat()} {last.number}"
    return base64.urlsafe_b64encode(position.encode()).decode()


def _position(cursor: str) -> tuple[datetime, str]:
    try:
        if found := re.fullmatch(
            rf"1 (\S+\+00:00) ({NUMBER})", base64.urlsafe_b64decode(cursor).decode()
        ):
            return datetime.fromisoformat(found[1]), found[2]
    except ValueError:
        pass
    raise ToolError("That cursor is not valid. Pass next_cursor unchanged, or start without one.")
