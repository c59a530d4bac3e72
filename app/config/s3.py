"""How to reach a bucket of Amazon S3, or of a store with the same API."""

from pathlib import Path
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, field_validator, model_validator

from .checks import check_url
from .credentials import Credential
from .http_destination import holds_certificates
from .proxy import Proxy
from .types import MadeOf, Settings


def _check_endpoint(text: str) -> str:
    if "@" in text:
        raise ValueError("must hold no user name or password; set accessKey and secretKey")
    url = urlsplit(check_url(text))
    if url.query or url.fragment:
        raise ValueError("must hold no ? or #")
    return text.rstrip("/")


class S3Account(Settings):
    """A bucket, and the keys for it."""

    bucket: Annotated[
        str,
        Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{1,254}$"),
        MadeOf("a bucket's name alone, with no s3:// or folder"),
    ]
    """The bucket, which must exist."""
    region: (
        Annotated[
            str,
            Field(pattern=r"^[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?$"),
            MadeOf("a region's code, as in eu-central-1"),
        ]
        | None
    ) = None
    """The bucket's region. By default sftpost starts with `AWS_REGION`, or else `us-east-1`, and
    follows the store's redirect."""
    endpoint: Annotated[str, AfterValidator(_check_endpoint)] | None = None
    """The URL of a store other than Amazon S3, without the bucket's name."""
    access_key: Credential | None = None
    """The access key's id. Without it, sftpost uses the
    [platform's identity](storage.md#credentials)."""
    secret_key: Credential | None = None
    """The secret that belongs to `accessKey`."""
    ca_file: Annotated[Path, AfterValidator(holds_certificates)] | None = None
    """A PEM file of certificates to trust in place of the usual ones. They are always verified."""
    proxy: Proxy | None = None
    """An HTTP proxy to connect through."""

    @field_validator("proxy")
    def _is_http(cls, proxy: Proxy | None) -> Proxy | None:
        if proxy and proxy.is_socks:
            raise ValueError("must be an http:// proxy for type s3")
        return proxy

    @model_validator(mode="after")
    def _has_both_keys(self) -> Self:
        if (self.access_key is None) != (self.secret_key is None):
            raise ValueError("set both accessKey and secretKey, or neither")
        return self
