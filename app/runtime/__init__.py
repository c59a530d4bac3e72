"""The running process: its destinations, its sources and its memory."""
