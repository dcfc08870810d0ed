"""Requests to one bucket, with plain values in and out."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

from visionmill._runtime.errors import OutputError, UsageError, VisionmillError
from visionmill._runtime.extras import import_extra
from visionmill._runtime.storage.base import Content

PART_BYTES = 16 << 20  # S3 takes 10,000 parts
# Enough that, with one request in ten failing, a job of a billion requests will likely lose none.
_RETRIES = {
    "max_retries": 10,
    "retry_timeout": timedelta(seconds=120),
    "backoff": {
        "init_backoff": timedelta(seconds=0.1),
        "max_backoff": timedelta(seconds=5),
        "base": 2,
    },
}
_TRIES_AT_A_SWAP = 4
_FROM_THE_INSTANCE = "latest/api/token|latest/meta-data|computeMetadata/|metadata/identity/"
_NO_BUCKET = ("NoSuchBucket", "ContainerNotFound")
_BAD_KEYS = (
    "AuthenticationFailed",
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "ExpiredToken",
    "InvalidToken",
)
_client_process: int | None = None  # where obstore's threads run


class _Service(NamedTuple):
    store: str  # obstore's class
    endpoint: str  # the variables to name in a message
    credentials: str
    tag: str = "e_tag"  # what a conditional write compares


_SERVICES = {
    "s3": _Service("S3Store", "AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"),
    "gs": _Service("GCSStore", "GOOGLE_BASE_URL", "GOOGLE_APPLICATION_CREDENTIALS", "version"),
    "az": _Service(
        "AzureStore",
        "AZURE_STORAGE_ENDPOINT",
        "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
    ),
}


class Meta(NamedTuple):
    size: int
    tag: str


class Bucket:
    """What is absent is None. Other faults are not one sample's, so they are no `InputError`."""

    def __init__(self, name: str, settings: dict[str, str]) -> None:
        """name: with its scheme, such as s3://pets."""
        global _client_process
        stores = import_extra("obstore.store", "s3", name[:5])
        _client_process = os.getpid()
        self._name, self._service = name, _SERVICES[name[:2]]
        self._endpoint = settings.get("endpoint") or settings.get("base_url", "")
        options = {"allow_http": self._endpoint.startswith("http://"), "timeout": "300s"}
        with self._asking("", "open"):
            self._store = getattr(stores, self._service.store)(
                name[5:], config=settings, client_options=options, retry_config=_RETRIES
            )

    def everything(self, folder: str, most: int | None = None) -> dict[str, Meta]:
        with self._asking(folder, "list"):
            pages = self._store.list(folder or None, chunk_size=most or 1000)
            objects = itertools.islice(itertools.chain.from_iterable(pages), most)
            return {each["path"]: _meta(each) for each in objects}

    def children(self, folder: str) -> tuple[dict[str, Meta], list[str]]:
        """The objects directly in a folder, and its folders."""
        with self._asking(folder, "list"):
            found = self._store.list_with_delimiter(folder or None)
        objects = {each["path"]: _meta(each) for each in found["objects"]}
        objects.pop(folder, None)  # the empty object that consoles make to show a folder
        return objects, list(found["common_prefixes"])

    def head(self, path: str) -> Meta | None:
        with self._asking(path, "read"):
            return _meta(self._store.head(path))
        return None

    def get(self, path: str, start: int = 0, length: int | None = None) -> tuple[bytes, str] | None:
        """Content and tag."""
        span = {"offset": start} if length is None else (start, start + max(length, 1))
        options = {"range": span} if start or length is not None else {}
        with self._asking(path, "read"):
            try:
                reply = self._store.get(path, options=options)
            except Exception as error:
                if _status(error) == "416":  # the range starts at or after the end
                    return b"", ""
                raise
            tag = reply.meta[self._service.tag] or ""
            return bytes(reply.bytes())[:length], tag
        return None

    def put(self, path: str, content: Content) -> None:
        if isinstance(content, bytes):
            with self._asking(path, "write"):
                self._store.put(path, content, chunk_size=PART_BYTES, max_concurrency=4)
            return
        # Pushed, since making a piece may itself take a request, which obstore's own pull forbids.
        open_writer = import_extra("obstore", "s3", "s3://").open_writer
        with self._asking(path, "write"):
            writer = open_writer(self._store, path, buffer_size=PART_BYTES, max_concurrency=4)
        for piece in content:
            with self._asking(path, "write"):
                writer.write(piece)
        with self._asking(path, "write"):
            writer.close()  # only now does the object appear

    def swap(self, path: str, content: bytes, tag: str | None) -> str | None:
        """Write only if the object still has this tag, or is still absent. None if not."""
        with self._asking(path, "write"):
            mode = "create" if tag is None else {self._service.tag: tag}
            for tries in itertools.count(1):
                try:
                    return self._store.put(path, content, mode=mode)[self._service.tag] or ""
                except Exception as error:
                    if type(error).__name__ in ("AlreadyExistsError", "PreconditionError"):
                        break
                    # obstore does not send it again over a broken connection; a lease may.
                    if _status(error) or " retries" in str(error) or tries == _TRIES_AT_A_SWAP:
                        raise
        return None

    def delete(self, path: str) -> None:
        with self._asking(path, "delete"):
            self._store.delete(path)

    @contextlib.contextmanager
    def _asking(self, path: str, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            is_absent = isinstance(error, FileNotFoundError) and _code(error) not in _NO_BUCKET
            if is_absent and verb in ("read", "delete"):
                return
            # The client's own words are left out, since a server's reply may quote credentials.
            raise self._explained(error, path, verb) from None

    def _explained(self, error: Exception, path: str, verb: str) -> VisionmillError:
        file, text, status = f"{self._name}/{path}".rstrip("/"), str(error), _status(error)
        code, service = _code(error), self._service
        if code in _NO_BUCKET:
            cause = f"there is no bucket '{self._name[5:]}'; check its name, or create it"
            return UsageError(cause, file=file, kind="no-bucket")
        if code in _BAD_KEYS or status == "401":
            cause = f"the credentials were refused ({code or status}); check or renew them"
            return UsageError(cause, file=file, kind="access-denied")
        if status == "403":
            cause = f"access is denied; check the credentials, and that they may {verb} here"
            return UsageError(cause, file=file, kind="access-denied")
        is_moved = code == "AuthorizationHeaderMalformed" or "redirect" in text.lower()
        if is_moved and service is _SERVICES["s3"]:
            return UsageError("the bucket is in another region; set AWS_REGION", file=file)
        if verb == "open" or re.search(_FROM_THE_INSTANCE, text):
            cause = f"there are no credentials, or none that can be read; set {service.credentials}"
            return UsageError(cause, file=file, kind="no-credentials")
        if status:
            cause = f"the server answered {status} {code}".rstrip()
        elif re.search(r"parse path|invalid path|empty path segment", text, re.IGNORECASE):
            cause = "a name here has an empty part, dots alone or a control character"
        elif isinstance(error, UnicodeError):
            cause = "a name here is not valid Unicode"
        else:
            server = self._endpoint or "the service"
            cause = f"no whole answer came from {server}; check the network and {service.endpoint}"
        kind = OutputError if verb in ("write", "delete") else VisionmillError
        return kind(f"cannot {verb} here: {cause}", file=file)


def connect(name: str, settings: dict[str, str]) -> Bucket:
    bucket: Bucket = _connect(name, tuple(settings.items()), os.getpid())
    return bucket


@functools.cache  # never dropped: a fork must not close its parent's connections
def _connect(name: str, settings: tuple[tuple[str, str], ...], process: int) -> Any:
    if _client_process in (None, process):
        return Bucket(name, dict(settings))
    from visionmill._runtime.storage.relay import Relay

    return Relay(name, dict(settings))


def _meta(found: Any) -> Meta:
    return Meta(found["size"], found["e_tag"] or str(found["last_modified"]))


def _code(error: Exception) -> str:
    return "".join(re.findall(r"<Code>(\w+)</Code>", str(error))[:1])


def _status(error: Exception) -> str:
    return "".join(re.findall(r"status code: (\d{3})", str(error))[:1])
