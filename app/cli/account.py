"""`sftpost account`."""

import argparse
import os
import re
import secrets
import string
import sys
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from ..config.columns import sql_name_error
from ..config.hosted import Home, ServerSettings, Username
from ..config.root import Config, load
from ..config.types import Id
from ..errors import ConfigError, SftpostError
from ..remote.hosted.host_key import fingerprint

_CHARACTERS = string.ascii_letters + string.digits
_PASSWORD_LENGTH, _API_KEY_LENGTH = 32, 128
_CONTROL_FOLDER = "ctlfile"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the user name, and the source's id")
    folder = "where to put the two secret files (default secrets)"
    parser.add_argument("--dir", type=Path, default="secrets", help=folder)
    parser.add_argument(
        "--home", metavar="PATH", help="the partner's folder (default /upload/NAME)"
    )
    table = "a table that control files may name; may be repeated (default data)"
    parser.add_argument("--table", metavar="NAME", action="append", help=table)
    destination = "where the records go (default: the configuration's only destination)"
    parser.add_argument("--destination", metavar="ID", help=destination)
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        default=os.environ.get("SFTPOST_CONFIG"),
        help="gives the port and the host key, and is not changed (or SFTPOST_CONFIG)",
    )


def run(arguments: argparse.Namespace) -> int:
    name, tables = arguments.name, arguments.table or ["data"]
    _checked("NAME", Id, name)
    _checked("NAME", Username, name)
    home = _checked("--home", Home, arguments.home or f"/upload/{name}")
    if errors := [f"--table {each}: {why}" for each in tables if (why := sql_name_error(each))]:
        raise ConfigError(*errors)
    config = load(arguments.config) if arguments.config else None
    destination = _destination(config, arguments.destination)
    for other in config.sources if config else ():
        if other.id == name or (other.type == "hosted" and other.username == name):
            raise ConfigError(f"NAME: the source {other.id} has that name already")
    key = fingerprint(config.server, config.state_dir) if config else "shown by `sftpost check`"
    password, api_key = _write_secrets(arguments.dir.absolute(), name)
    source = {"id": name, "type": "hosted", "username": name, "password": {"file": str(password)}}
    source |= {"home": home, "format": "csv", "destination": destination}
    loads = {"directory": _CONTROL_FOLDER, "apiKey": {"file": str(api_key)}}
    source["controlFiles"] = loads | {"tables": {table: {} for table in tables}}
    print("# Add this source to the configuration, declare each table's columns, and restart.")
    print("# Without controlFiles, each file is read as soon as it is uploaded.")
    print(yaml.safe_dump({"sources": [source]}, sort_keys=False, width=sys.maxsize))
    server = config.server if config else ServerSettings()
    is_local = server.host in ("127.0.0.1", "localhost", "::1")
    advice = f"""\
Tell the partner:
  Protocol   SFTP, at this machine's address, port {server.port}
  Host key   {key}
  User       {name}
  Password   the text in {password}
  API key    the text in {api_key}
  Upload each data file to {home}, and then a file that ends in .ctl to
  {home.rstrip("/")}/{_CONTROL_FOLDER}, with these lines:
    uploadFilename=THE-DATA-FILE
    userAPIKey=THE-API-KEY
    runTaskJob=load
    targetTableName={tables[0]}"""
    if is_local:
        advice += "\nThe server takes no connections from other machines until you set server.host."
    print(re.sub(r"(?m)^", "# ", advice))
    return 0


def _checked(option: str, kind: Any, value: str) -> str:
    try:
        return str(TypeAdapter(kind).validate_python(value))
    except ValidationError as error:
        message = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise ConfigError(f"{option}: {message}") from None


def _destination(config: Config | None, chosen: str | None) -> str:
    known = [destination.id for destination in config.destinations] if config else []
    if chosen and known and chosen not in known:
        raise ConfigError(f"--destination: {chosen} is not one of {', '.join(known)}")
    return chosen or (known[0] if len(known) == 1 else "YOUR-DESTINATION")


def _write_secrets(folder: Path, name: str) -> tuple[Path, Path]:
    """Never replaces a file, as a partner may be using what it holds."""
    password, api_key = folder / f"{name}-password", folder / f"{name}-api-key"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path in filter(os.path.lexists, (password, api_key)):
            raise SftpostError(f"{path} exists already. To issue new secrets, first remove it")
        for path, length in (password, _PASSWORD_LENGTH), (api_key, _API_KEY_LENGTH):
            path.touch(mode=0o600, exist_ok=False)
            path.write_text("".join(secrets.choice(_CHARACTERS) for _ in range(length)))
    except OSError as error:
        raise SftpostError(f"--dir {folder}: {error.strerror}") from None
    return password, api_key
