"""The journal, in SQLite or PostgreSQL: deliveries, keys, intents, counters and queues."""
