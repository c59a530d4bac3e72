"""The variable-length integers of Avro and Thrift."""


def varint(number: int) -> bytes:
    """A number that is not negative, seven bits to a byte, the lowest first."""
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)
