-- Runs unchanged on PostgreSQL and SQLite.

CREATE TABLE customers (
    id      integer PRIMARY KEY,
    email   text NOT NULL UNIQUE CHECK (email = lower(email)),
    name    text NOT NULL,
    phone   text,
    address text
);

CREATE TABLE orders (
    number        text PRIMARY KEY,
    customer_id   integer NOT NULL REFERENCES customers,
    status        text NOT NULL
                  CHECK (status IN ('pending', 'paid', 'shipped', 'delivered', 'cancelled')),
    placed_at     timestamptz NOT NULL,
    total_cents   integer NOT NULL,
    currency      text NOT NULL,
    note          text,
    payment_token text,
    cancel_reason text,
    cancelled_by  text
);
CREATE INDEX orders_newest ON orders (placed_at, number);
CREATE INDEX orders_by_customer ON orders (customer_id, placed_at, number);
CREATE INDEX orders_by_status ON orders (status, placed_at, number);

CREATE TABLE items (
    order_number text NOT NULL REFERENCES orders,
    line         integer NOT NULL,
    product      text NOT NULL,
    quantity     integer NOT NULL,
    price_cents  integer NOT NULL,
    PRIMARY KEY (order_number, line)
);

-- All that the support server can see: no address, phone or payment column.
CREATE VIEW support_orders AS
    SELECT o.number, c.email, c.name AS customer, o.status, o.placed_at, o.total_cents,
           o.currency, o.note
    FROM orders o JOIN customers c ON c.id = o.customer_id;

CREATE VIEW support_items AS
    SELECT order_number, line, product, quantity, price_cents FROM items;
