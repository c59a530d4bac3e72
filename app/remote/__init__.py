"""Thin transports to partners' servers. Their libraries' errors stop here."""
