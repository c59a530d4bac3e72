"""What an error adds when a setting's name or value is a common wrong guess."""

import difflib
from collections.abc import Collection

_MAX_LISTED = 15
_ONLY_HOSTED = ("keepdays", "quotabytes", "allowfrom", "authorizedkeys", "home")
_GUESSES = (
    # A setting that the group has, the guesses, and what they mean if not that setting itself.
    ("ifExists", "overwrite replace", "ifExists: replace"),
    ("controlFile", "trigger triggerfile donefile flagfile markerfile", ""),
    ("directory", "dir folder path remotedir remotedirectory remotepath", ""),
    ("privateKey", "key keyfile identityfile sshkey", ""),
    ("hostKey", "fingerprint knownhosts", ""),
    ("encrypt", "pgp gpg", ""),
    ("encoding", "charset codepage", ""),
    ("preamble", "header headerline", "csv: {header: ...}, or preamble for a line of your own"),
    ("trailer", "footer", ""),
    ("csv", "delimiter separator", "csv: {delimiter: ...}"),
    ("csv", "quote quoting", "csv: {quote: ...}"),
    ("formulas", "encoding charset bom preamble trailer", "to set it beside csv, not inside"),
    ("width", "length size", "width, or maxLength"),
    ("pattern", "format dateformat", "output: {pattern: ...} to write, or pattern to read"),
)
MAP_EXAMPLES = {
    "ControlFile": "{extension: .done}",
    "Proxy": "{url: http://HOST:PORT}",
    "Column": "{name: id}",
    "Encryption": "{publicKey: {file: partner.asc}}",
}
"""By the name of the class, for a group of settings that was given a single value."""


def for_unknown_setting(name: str, known: Collection[str]) -> str:
    by_lowercase = {setting.lower(): setting for setting in known}
    plain = name.lower().replace("_", "").replace("-", "")
    for setting, guesses, meant in _GUESSES:
        if setting in known and plain in guesses.split() and plain not in by_lowercase:
            return f"did you mean {meant or setting}?"
    if "keepDays" in known and plain in ("host", "port", "hostkey", "privatekey"):
        return "the hosted server's host, port and privateKey go under the top-level server"
    if "paths" in known and "keepDays" not in known and plain in _ONLY_HOSTED:
        return "only type hosted has it"
    if "password" in known and "hostKey" not in known and plain in ("hostkey", "privatekey"):
        return "only type sftp has it"
    if close := difflib.get_close_matches(plain, by_lowercase, n=1):
        return f"did you mean {by_lowercase[close[0]]}?"
    if len(known) > _MAX_LISTED:
        return "docs/settings.md lists them all"
    return f"the settings here are {', '.join(known)}"


def for_wrong_choice(given: object, choices: str) -> str:
    """`choices` holds each allowed value in single quotes, as pydantic lists them."""
    if isinstance(given, str) and f"'{given.lower()}'" in choices.lower():
        return ", in that letter case"
    return "; file delivers a zip, XML or any other file unchanged" if "'file'" in choices else ""
