"""Destinations with a `queue`: they store what they accept, and deliver it from the database."""
