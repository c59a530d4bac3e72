"""The configuration file. Parsing, the JSON schema and docs/settings.md come from these models."""
