-- PostgreSQL only. Run it after schema.sql, as the tables' owner, then give each role a password.
-- The grants are the boundary. A session could lift its own timeout, but not those.

REVOKE CREATE ON SCHEMA public FROM PUBLIC;

CREATE ROLE orders_reader LOGIN CONNECTION LIMIT 10;
ALTER ROLE orders_reader SET statement_timeout = '5s';
GRANT SELECT ON support_orders, support_items TO orders_reader;

CREATE ROLE orders_canceller LOGIN CONNECTION LIMIT 10;
ALTER ROLE orders_canceller SET statement_timeout = '5s';
GRANT SELECT (number, status), UPDATE (status, cancel_reason, cancelled_by)
    ON orders TO orders_canceller;
