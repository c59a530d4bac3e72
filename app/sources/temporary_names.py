"""The names that upload tools and servers give to what is not finished."""

import re

_FILES = re.compile(
    r"""
      .*\.(part|filepart|partial)  # curl scripts and Firefox; WinSCP; rclone
    | .*\.(tmp|temp|writing|uploading|inprogress|_copying_)  # integration tools; Hadoop
    | .*\.(crdownload|opdownload|lftp-pget-status)  # Chrome and Edge; Opera; lftp
    | \.(in\.|pureftpd-upload\.|sftpgo-upload\.|goutputstream-).+  # lftp and ProFTPD; others
    | \.nfs[0-9a-f]{16,}  # a deleted file that is still open
    | \..+\.(?!ndjson|\d{6})[a-z0-9]{6}  # rsync: .a.csv.Xy3zQ1
    | .*\.(csv|tsv|txt|json|jsonl|ndjson|parquet|avro|gz|zst|zip|pgp|gpg|ctl)
      -[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}  # Cyberduck: a.csv-UUID
    """,
    re.DOTALL | re.IGNORECASE | re.VERBOSE,
)
TEMPORARY_FOLDERS = frozenset({".~tmp~", ".rsync-partial", "_temporary"})
"""rsync's --delay-updates and --partial-dir, and Hadoop and Spark."""


def is_temporary(name: str, pattern: str) -> bool:
    """A glob that spells such a name out, as `*.tmp` does, asks for it, unless it is hidden."""
    if not _FILES.fullmatch(name):
        return False
    asked = pattern.rpartition("/")[2]
    return not (_FILES.fullmatch(asked) and name.startswith(".") == asked.startswith("."))
