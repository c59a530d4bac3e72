"""Reading Arrow IPC streams."""
