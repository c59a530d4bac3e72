"""The file endings of compression and encryption, for files that are written, read and sent."""

EXTENSIONS = {
    "none": "",
    "gzip": ".gz",
    "zstd": ".zst",
    "lz4": ".lz4",
    "snappy": ".sz",
    "zip": ".zip",
}
COMPRESSIONS = {ending: name for name, ending in EXTENSIONS.items() if ending}
READ_ONLY_COMPRESSIONS = {
    ".bz2": "bzip2",
    ".xz": "xz",
    **dict.fromkeys((".tar", ".tgz", ".tbz", ".tbz2", ".txz", ".tzst"), "tar"),
}
"""Sources read these too, and nothing writes them."""
PGP_ENDINGS = (".pgp", ".gpg", ".asc")
