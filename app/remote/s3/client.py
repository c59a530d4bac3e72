"""Makes the botocore client of a destination. It blocks, so a thread calls it."""

import os
from functools import partial
from typing import Any
from urllib.parse import quote

import botocore.session
from botocore.config import Config

from ...config.credentials import CredentialError, SecretRef
from ...config.destination import S3Destination
from ...errors import Cause, ServerRefusalError
from ...units import MIB


def new_client(settings: S3Destination, connections: int) -> Any:
    """No variable or profile can change its endpoint or proxy. It does not retry by itself."""
    config = Config(
        connect_timeout=settings.stall_after_secs,  # it also limits each send
        read_timeout=settings.stall_after_secs,
        retries={"total_max_attempts": 1, "mode": "legacy"},
        max_pool_connections=connections,
        defaults_mode="legacy",
        ignore_configured_endpoint_urls=True,
        proxies=_proxies(settings),
        parameter_validation=False,
        signature_version="s3v4",
        # Each body has a signed Content-MD5, which every store checks. Many refuse newer checksums.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3={"payload_signing_enabled": False},
    )
    session = botocore.session.Session()
    region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
    client = session.create_client(
        "s3",
        region_name=settings.region or region or "us-east-1",
        endpoint_url=settings.endpoint,
        verify=str(settings.ca_file) if settings.ca_file else True,
        aws_access_key_id=_read("accessKey", settings.access_key),
        aws_secret_access_key=_read("secretKey", settings.secret_key),
        config=config,
    )
    client.meta.events.register("before-send.s3", _send_small_body_at_once)
    client.meta.events.register_first("needs-retry.s3", partial(_check_redirect, settings))
    return client


def _read(setting: str, secret: SecretRef | None) -> str | None:
    try:
        text = secret.read().strip() if secret else None
        if text and not (text.isascii() and text.isprintable()):
            raise CredentialError("must be one line of ASCII text")
    except CredentialError as error:
        raise ServerRefusalError(f"{setting}: {error}", Cause.SIGN_IN, permanent=True) from None
    return text


def _proxies(settings: S3Destination) -> dict[str, str]:
    if not (proxy := settings.proxy):
        return {}
    url = proxy.url
    if proxy.username:
        password = _read("proxy.password", proxy.password) or ""
        url = url.replace("//", f"//{quote(proxy.username, '')}:{quote(password, '')}@", 1)
    return {"http": url, "https": url}


def _send_small_body_at_once(request: Any, **_: object) -> None:
    """`Expect: 100-continue` costs a round trip. It is not among the signed headers."""
    if int(request.headers.get("Content-Length", 0)) < MIB:
        request.headers.pop("Expect", None)


def _check_redirect(settings: S3Destination, response: Any, operation: Any, **_: object) -> None:
    """Stops botocore from storing data in a region that was not chosen.

    If a redirect names no region, botocore asks for it with HeadBucket, again and again.
    """
    if not response or (status := response[0].status_code) not in (301, 302, 307, 400):
        return
    actual = response[0].headers.get("x-amz-bucket-region")
    actual = actual or response[1].get("Error", {}).get("Region")
    if actual and settings.region and actual != settings.region:
        message = f"the bucket {settings.bucket} is in the region {actual[:64]!r}"
        message = f"{message}, not in {settings.region}. Correct region"
        raise ServerRefusalError(message, Cause.NO_DIRECTORY, permanent=True)
    if not actual and status != 400 and operation.name == "HeadBucket":
        message = "the store answered with a redirect. Check endpoint, and whether it needs https"
        raise ServerRefusalError(message, Cause.NO_DIRECTORY, permanent=True)
