"""Hosted sources: how the uploads of an account reach the steps that all sources share."""
