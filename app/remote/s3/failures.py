"""Words what botocore raises, with the cause and what to do about it."""

from botocore import exceptions
from botocore.parsers import ResponseParserError

from ...config.destination import S3Destination
from ...errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError
from ..refusals import (
    RemoteExistsError,
    RemoteNotFoundError,
    RemotePermissionError,
    RemoteUnsupportedError,
)

NOT_S3 = "the response is not that of an S3 API. Check endpoint"
_EXPIRED = "The credentials have expired or were revoked; renew them"
_REGION = "Check region and endpoint"
_SIGN_IN_HINTS = {
    "InvalidAccessKeyId": "Check accessKey, and that it is for this endpoint",
    "SignatureDoesNotMatch": "Check secretKey",
    "Unauthorized": "Check accessKey and secretKey",
    "ExpiredToken": _EXPIRED,
    "InvalidToken": _EXPIRED,
    "TokenRefreshRequired": _EXPIRED,
    "RequestTimeTooSkewed": "Correct this machine's clock",
}
_BUCKET_HINTS = {
    "NoSuchBucket": "Create the bucket, or correct bucket",
    "InvalidBucketName": "Correct bucket",
    "PermanentRedirect": _REGION,
    "AuthorizationHeaderMalformed": _REGION,
    "IllegalLocationConstraintException": _REGION,
    "InvalidRegion": _REGION,
}
_FULL = ("QuotaExceeded", "XMinioStorageFull", "XMinioAdminBucketQuotaExceeded")
_PASSING = ("RequestTimeout", "BadDigest", "IncompleteBody")
_STATUSES = {
    "AccessDenied": 403,
    "NoSuchUpload": 404,
    "PreconditionFailed": 412,
    "NotImplemented": 501,
}
"""Google's store sends the last with 400. botocore gives 500 for any error in the body of a 200."""
_ACTIONS = {
    "connect": "s3:ListBucket",
    "stat": "s3:GetObject and s3:ListBucket",
    "read": "s3:GetObject",
    "remove": "s3:DeleteObject and s3:AbortMultipartUpload",
    "list": "s3:ListBucketMultipartUploads and s3:ListMultipartUploadParts",
}
_NO_IDENTITY = (
    exceptions.NoCredentialsError,
    exceptions.PartialCredentialsError,
    exceptions.CredentialRetrievalError,
)


class NotSentError(ConnectionLostError):
    """No connection could be made, so the request had no effect."""


class StartAgainError(ServerRefusalError):
    """The store will not complete this multipart upload, but may complete a new one."""


class UnexplainedError(ServerRefusalError):
    """A 400 with no body, as for a HEAD."""

    permanent = True


_BY_CODE = {
    "InvalidPart": StartAgainError,
    "ConditionalRequestConflict": StartAgainError,
    "400": UnexplainedError,
}


def is_timeout(error: BaseException | None) -> bool:
    """A timeout in sending is wrapped twice."""
    while error and not isinstance(error, TimeoutError):
        error = error.__cause__ or error.__context__
    return error is not None


def convert(
    error: Exception, operation: str, action: str, settings: S3Destination
) -> RemoteError | None:
    if isinstance(error, exceptions.ClientError):
        return _of_response(error, operation, action)
    if isinstance(error, _NO_IDENTITY):
        hint = "Set accessKey and secretKey, or give this machine or pod a role"
        message = f"{action}: no credentials were found. {hint}"
        return ServerRefusalError(message, Cause.SIGN_IN, permanent=True)
    if isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
        return _of_connection(error, action, settings)
    if isinstance(error, ResponseParserError):
        return ConnectionLostError(f"{action}: {NOT_S3}")
    if isinstance(error, exceptions.BotoCoreError) or operation == "connect":
        # Their texts can quote a file of credentials. A missing token file is an OSError.
        hint = "Check the AWS_ variables and the files that they name"
        message = f"{action}: the S3 client failed with {type(error).__name__}. {hint}"
        return ServerRefusalError(message, Cause.SIGN_IN, permanent=True)
    return None


def _of_connection(error: Exception, action: str, settings: S3Destination) -> RemoteError:
    store = settings.endpoint or "Amazon S3"
    if isinstance(error, exceptions.SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
        message = f"{action}: the certificate of {store} is not trusted, or is for another name"
        hint = "Check endpoint, or set caFile"
        return ServerRefusalError(f"{message}. {hint}", Cause.HOST_KEY, permanent=True)
    if isinstance(error, exceptions.ProxyConnectionError):
        return NotSentError(f"{action}: no connection through the proxy. Check proxy")
    if isinstance(error, exceptions.EndpointConnectionError | exceptions.ConnectTimeoutError):
        hint = "Check endpoint" if settings.endpoint else "Check region"
        return NotSentError(f"{action}: cannot connect to {store}. {hint} and the network")
    if isinstance(error, exceptions.SSLError):
        return ConnectionLostError(f"{action}: TLS with {store} failed. Check that it uses https")
    return ConnectionLostError(f"{action}: the connection was lost")


def _of_response(error: exceptions.ClientError, operation: str, action: str) -> RemoteError:
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    details = error.response.get("Error", {})
    code, text = str(details.get("Code") or status)[:64], str(details.get("Message") or "")[:200]
    message = f"{action}: the store answered {code} {text!r}"
    for hints, cause in ((_SIGN_IN_HINTS, Cause.SIGN_IN), (_BUCKET_HINTS, Cause.NO_DIRECTORY)):
        if code in hints:
            return ServerRefusalError(f"{message}. {hints[code]}", cause, permanent=True)
    if code in _BY_CODE:
        return _BY_CODE[code](message)
    status = _STATUSES.get(code, status)
    if status == 507 or code in _FULL:
        return ServerRefusalError(f"{message}. Check the store's free space and quota")
    if status in (401, 403):
        needed = _ACTIONS.get(operation, "s3:PutObject")
        if "kms:" in str(details.get("Message")):
            needed = "kms:GenerateDataKey and kms:Decrypt for the bucket's key"
        return RemotePermissionError(f"{message}. Check that the identity has {needed}")
    if status == 404 and operation == "connect":
        return ServerRefusalError(f"{message}: {NOT_S3}", Cause.NO_DIRECTORY, permanent=True)
    by_status = {404: RemoteNotFoundError, 412: RemoteExistsError, 501: RemoteUnsupportedError}
    if status in by_status:
        return by_status[status](message)
    if status >= 500 and code != "SlowDown" and operation in ("rename", "remove"):
        return ConnectionLostError(message, Cause.SERVER)  # it may have had its effect
    may_pass = status >= 500 or status in (408, 409, 429) or code in _PASSING
    return ServerRefusalError(message, permanent=not may_pass)
