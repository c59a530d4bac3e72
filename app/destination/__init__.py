"""A destination: takes batches of records, gathers them into files, and has those delivered."""
