"""What reading and writing Avro have in common."""

NAME_IN_DOC = "sftpost.nameInDoc"
"""Marks a field that was renamed because Avro forbids its name. Its `doc` holds the original."""


def varint(number: int) -> bytes:
    """Encodes a non-negative integer as Avro and Thrift do: 7 bits to a byte, the lowest first."""
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)
