"""How much a body that names its columns only once may grow into."""

from ..errors import TooLargeError
from .options import Options

_DEFAULT_MAX_BYTES = 64 * 2**20
_NAMES_FACTOR = 8


def max_bytes(options: Options) -> int:
    return options.max_bytes or _DEFAULT_MAX_BYTES


def check_names(size: int, options: Options) -> None:
    """`size` is what the column names come to when every record repeats them, as JSON does."""
    if size > (limit := _NAMES_FACTOR * max(max_bytes(options), _DEFAULT_MAX_BYTES)):
        raise TooLargeError(
            f"the batch's rows times its column names are more than {limit} bytes; "
            "send fewer records at a time"
        )
