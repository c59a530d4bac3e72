"""Writes docs/settings.md from the models in app/config.

`SECTIONS` says where each setting is shown. A section without `names` gets those of its models'
settings that no other section shows, so a new setting appears without any change here.
"""

import re
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

from app.config.columns import Column, ColumnOutput, ColumnRules
from app.config.control_file import ControlFile
from app.config.credentials import SecretRef, SecretValue
from app.config.destination import (
    DirectoryDestination,
    FtpDestination,
    FtpsDestination,
    S3Destination,
    SftpDestination,
)
from app.config.ftp import FtpAccount, FtpsAccount
from app.config.hosted import HostedSource, ServerSettings
from app.config.http_destination import HttpDestination
from app.config.journal import JournalSettings
from app.config.output import CsvOptions, Encryption
from app.config.proxy import Proxy
from app.config.queue import QueueSettings
from app.config.root import Config, Token
from app.config.source import (
    ControlFiles,
    FtpSource,
    FtpsSource,
    MoveTo,
    SftpSource,
    SourceSettings,
    Table,
)
from app.config.source_format import Decryption, FileSettings
from app.config.ssh import SshAccount, SshSettings
from app.config.types import Between, Id, MadeOf, OnlyWith, Settings, TextTemplate
from app.units import show_size
from tests.support.descriptions import describe_settings

INTRODUCTION = """\
# Settings

<!-- Generated from app/config by `make openapi`. Change a description there, not here. -->

The configuration is one YAML or JSON file. sftpost does not start if a setting is unknown or out of
range, and lists every error with its place in the file.
`sftpost check --config FILE --offline` validates
the file without connecting anywhere. [`config.schema.json`](../openapi/config.schema.json) gives
editors completion.

- A **batch** is the records of one request. A file has **landed** when it is on the partner's
  server, complete and under its final name.
- A **size** is a number of bytes, or text such as `128 MiB` or `32 MB`.
- An **id** is up to 128 letters, digits and `_.-`, starting with a letter or digit.
- A relative **local path** starts from the working directory.
- Settings whose names end in `Secs` are in seconds.
- A setting with a blank default is optional.
"""

CREDENTIALS = """\
The file never holds a secret. A setting of the type *credential* says where to find one:

| form | the secret is in |
|---|---|
| `SFTP_PASSWORD` | that environment variable |
| `{file: PATH}` | that file, without one final line break |
| `{secret: NAME}` | the file `<secretsDir>/NAME` |
| `{secret: NAME, version: 2}` | the file `<secretsDir>/NAME/2` |

A file is read again each time it is used (a token's, at most once a second), so changing a secret
needs no restart. sftpost does not start if a credential is missing.
The error names the setting but not its
value, which may be a pasted secret.

Where plain text is allowed too, as in `headers`, write a secret as `{credential: NAME}`:"""


@dataclass(frozen=True)
class Section:
    heading: str
    models: tuple = ()
    text: str = ""
    names: str = ""

    @property
    def title(self):
        return self.heading.lstrip("# ")

    @property
    def link(self):
        anchor = re.sub(r"[^\w -]", "", self.title.lower()).replace(" ", "-")
        return f"[{self.title}](#{anchor})"


SSH, COLUMNS = "[SSH connection](#ssh-connection)", "[declared columns](#declared-columns)"
FTP, TLS = "[FTP connection](#ftp-connection)", "the [TLS](#tls) settings"

# Other pages link to these headings, so keep their words.
SECTIONS = [
    Section("## Top level", (Config,)),
    Section("## Credentials", (SecretValue,), CREDENTIALS),
    Section("## Tokens", (Token,), "Each entry of `tokens`."),
    Section("## Journal", (JournalSettings,), "The settings under `journal`."),
    Section(
        "## SSH connection",
        (SshAccount, SshSettings),
        "SFTP destinations and SFTP sources also have these settings.",
    ),
    Section("## Proxy", (Proxy,), "The settings under `proxy`, in a destination or a source."),
    Section(
        "## FTP connection",
        (FtpAccount,),
        "Destinations and sources of the types `ftp` and `ftps` also have these settings.",
    ),
    Section("### TLS", (FtpsAccount,), "Only for the type `ftps`."),
    Section(
        "## SFTP destinations",
        (SftpDestination,),
        f"An entry of `destinations` takes the settings below, those of the {SSH}, and those of "
        f"{COLUMNS}.",
        "id type",
    ),
    Section(
        "### Folders and names",
        (SftpDestination,),
        names="directory prefix fileName extension entryName timezone filePerBatch ifExists "
        "fileMode tempDirectory tempExtension rename controlFile",
    ),
    Section(
        "### File contents",
        (SftpDestination,),
        names="format field newlines csv compression compressionLevel encrypt maxObjectBytes",
    ),
    Section(
        "### Layout",
        (SftpDestination,),
        "[Layouts](layouts.md) has the rules and examples.",
        "encoding bom lineEnd preamble trailer",
    ),
    Section(
        "### Timing and memory",
        (SftpDestination,),
        names="holdSecs fileIntervalSecs bufferBytes parallelFiles inFlight queue",
    ),
    Section("### Whole files", (SftpDestination,), names="maxFileBytes spoolBytes"),
    Section("### Failures and retries", (SftpDestination,)),
    Section(
        "### Queue",
        (QueueSettings,),
        "The settings under a destination's `queue`. [The queue](queue.md) explains them.",
    ),
    Section("### CSV output", (CsvOptions,), "The settings under a destination's `csv`."),
    Section("### Encryption", (Encryption,), "The settings under a destination's `encrypt`."),
    Section(
        "### Control file", (ControlFile,), "The settings under a destination's `controlFile`."
    ),
    Section(
        "## FTP destinations",
        (FtpDestination,),
        f"They take the settings of [SFTP destinations](#sftp-destinations), with the {FTP} in "
        "place of the SSH connection.",
        "type",
    ),
    Section("### FTPS destinations", (FtpsDestination,), f"They also take {TLS}.", "type"),
    Section(
        "## Directory destinations",
        (DirectoryDestination,),
        "They take the settings of [SFTP destinations](#sftp-destinations), without the SSH "
        "connection. [Folders and buckets](storage.md) explains them.",
        "type directory",
    ),
    Section(
        "## S3 destinations",
        (S3Destination,),
        "They take the settings of [SFTP destinations](#sftp-destinations), but for the SSH "
        "connection, `rename`, `tempDirectory`, `tempExtension` and `fileMode`.",
        "type bucket region endpoint accessKey secretKey directory caFile proxy inFlight",
    ),
    Section(
        "## HTTP destinations",
        (HttpDestination,),
        f"An entry of `destinations` takes the settings below and those of {COLUMNS}. Without "
        "`columns`, CSV cells are posted as strings.",
    ),
    Section(
        "## Sources",
        (SourceSettings,),
        f"An entry of `sources` takes the settings below, those of its type, and those of "
        f"{COLUMNS}.",
        "id destination prefix recordPrefixes",
    ),
    Section("### SFTP sources", (SftpSource,), f"They also take the settings of the {SSH}."),
    Section("### FTP sources", (FtpSource,), f"They also take the settings of the {FTP}."),
    Section("### FTPS sources", (FtpsSource,), f"They also take those of the {FTP}, and {TLS}."),
    Section("### Hosted sources", (HostedSource,), "[Hosting](hosting.md) has an example."),
    Section("### The hosted server", (ServerSettings,), "The top-level settings under `server`."),
    Section(
        "### Which files and when",
        (SourceSettings,),
        "[When files arrive](arrivals.md) has the rules and examples.",
        "paths pathRegex exclude mode startFrom pollIntervalSecs schedule expect timezone "
        "minimumAgeSecs marker skipIdentical allowEmpty afterRead onFailure controlFiles",
    ),
    Section("### Source file formats", (FileSettings,)),
    Section("### Source timeouts and memory", (SourceSettings,)),
    Section("### Moving files", (MoveTo,), "The setting under `afterRead` or `onFailure`."),
    Section("### Decryption", (Decryption,), "The settings under a source's `decrypt`."),
    Section(
        "### Loads",
        (ControlFiles,),
        "The settings under a source's `controlFiles`. A load is the reading of the data files "
        "that one control file names.",
    ),
    Section(
        "### Tables",
        (Table,),
        f"Each value of `tables`. It also takes `columns` and `extraFields`, as in {COLUMNS}.",
    ),
    Section(
        "## Declared columns",
        (ColumnRules,),
        "Destinations, sources and tables also have these settings. Sources and "
        "tables have their own `maxErrorCount`.",
    ),
    Section("### Column", (Column,), "Each entry of `columns`."),
    Section("### Column output", (ColumnOutput,), "The settings under a column's `output`."),
]

_MODELS = {model for section in SECTIONS for model in section.models}
_PLAIN_TYPES = {
    bool: "`true`, `false`",
    int: "integer",
    float: "number",
    str: "text",
    Path: "local path",
    IPv4Network: "IPv4 range",
    IPv6Network: "IPv6 range",
    re.Pattern[str]: "regular expression",
    tuple[str, ...]: "text, or a list of text",
    tuple[str, str]: "list of two texts",
    SecretRef: "[credential](#credentials)",
    SecretValue: "[`{credential: ...}`](#credentials)",
}


def settings_page():
    describe_settings()
    parts = [INTRODUCTION, _contents()]
    for section in SECTIONS:
        rows = "".join(map(_row, fields_in(section)))
        table = f"| setting | type | default | description |\n|---|---|---|---|\n{rows}"
        parts += [f"{part}\n" for part in (section.heading, section.text) if part] + [table]
    return "\n".join(parts)


def fields_in(section):
    fields = {field.alias: field for model in section.models for field in _own_fields(model)}
    if section.names:
        return [fields[name] for name in section.names.split()]
    elsewhere = " ".join(other.names for other in SECTIONS if other.models == section.models)
    return [field for name, field in fields.items() if name not in elsewhere.split()]


def _own_fields(model):
    """Leaves out those that it inherits unchanged from a model with a section of its own."""
    for name, field in model.model_fields.items():
        owner = next(cls for cls in model.__mro__ if name in vars(cls).get("__annotations__", {}))
        if not any(base in _MODELS and issubclass(base, owner) for base in model.__mro__[1:]):
            yield field


def _contents():
    lines = []
    for section in SECTIONS:
        if section.heading.startswith("## "):
            lines.append([section.link])
        else:
            lines[-1].append(section.link)
    rows = "".join(f"| {first} | {', '.join(rest)} |\n" for first, *rest in lines)
    return f"| section | parts |\n|---|---|\n{rows}"


def _row(field):
    only = [f"Only with {_code_words(rule)}." for rule in field.metadata if type(rule) is OnlyWith]
    description = " ".join([*field.description.split(), *only])
    cells = [
        f"`{field.alias}`",
        _type(field.annotation, field.metadata),
        _default(field),
        description,
    ]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


def _code_words(rule):
    setting, _, choices = str(rule).partition(" ")
    return f"the {setting} " + re.sub(r"\b(?!or\b)\w+", r"`\g<0>`", choices)


def _type(annotation, rules=()):
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation == Id or Id.__metadata__[-1] in rules:
        return "id"
    if origin is Annotated:
        return _type(arguments[0], [*arguments[1:], *rules])
    if origin in (Union, UnionType):
        return " or ".join(_type(one, rules) for one in arguments if one is not NoneType)
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin is list:
        return f"list of {_type(arguments[0])}"
    if origin is dict:
        return f"map of names to {_type(arguments[1])}"
    if annotation not in _PLAIN_TYPES and issubclass(annotation, Settings):
        return next(section.link for section in SECTIONS if annotation in section.models)
    return _plain_type(annotation, rules)


def _plain_type(annotation, rules):
    for rule in rules:
        if isinstance(rule, Between):
            name = "size" if rule.size else _PLAIN_TYPES[annotation]
            return f"{name}, {rule}".replace(" 1 bytes", " 1 byte")
        if isinstance(rule, TextTemplate):
            return str(rule)
        if isinstance(rule, MadeOf):
            return str(rule).replace("_.-", "`_.-`")
    return _PLAIN_TYPES[annotation]


def _default(field):
    default = field.default
    if field.is_required():
        return "required"
    if default in (None, "", [], {}) or isinstance(default, Settings):
        return ""
    if default == " ":
        return "a space"
    if any(isinstance(rule, Between) and rule.size for rule in field.metadata):
        return f"`{show_size(default)}`"
    return f"`{str(default).lower() if isinstance(default, bool) else default}`"
