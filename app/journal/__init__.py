"""The journal: deliveries, idempotency keys, intents and counters, in SQLite or PostgreSQL."""
