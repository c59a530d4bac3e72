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
PGP_ENDINGS = (".pgp", ".gpg", ".asc")
