"""One file over HTTP, resumed where it broke off."""

import re
import time
import zlib
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from snakelm.core.bars import byte_progress
from snakelm.core.console import warn
from snakelm.core.files import flush_to_disk, sha256_of

if TYPE_CHECKING:
    from requests import Response

_ATTEMPTS = 5  # in a row that get no further
_LONGEST_PAUSE_SECONDS = 60
_TIMEOUT_SECONDS = (15, 120)  # to connect, and between bytes
_BLOCK_BYTES = 1 << 18
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_PAGE_TYPES = ("text/html", "application/xhtml+xml")
_PAGE_START = re.compile(
    r"\s*(<\?xml[^>]*>\s*)?<(!--|(!doctype|html|head|body|meta|link|title|script|style|iframe"
    r"|div|span|form|table|center|font|h[1-6]|a|b|br|p)[\s/>])",
    re.IGNORECASE,
)
_SNIFFED_BYTES = 1 << 14


class Unreachable(Exception):
    """The source did not give the file. The message is the reason, and holds no address."""


class WrongChecksum(Exception):
    """The message is the SHA-256 that the file has."""


class WebPage(Exception):
    """The server answered with HTML, such as a login or preview page."""


class _Interrupted(Exception):
    def __init__(self, reason: str, retry_after_seconds: int = 0) -> None:
        super().__init__(reason)
        self.retry_after_seconds = retry_after_seconds


def download(
    url: str,
    target: Path,
    sha256: str | None = None,
    may_be_page: bool = True,
    first_pause_seconds: float = 0.5,
) -> None:
    """Fetch `url` into `target`. After a failure, TARGET.part is kept for the next call."""
    transfer = _Transfer(url, target, may_be_page, has_checksum=sha256 is not None)
    for is_last_round in (False, True):
        transfer.complete(first_pause_seconds)
        if sha256 is None or (found := sha256_of(transfer.part)) == sha256.lower():
            break
        # The first bytes of a resumed file may be another version's, so it gets a second round.
        resumed = transfer.resumed
        transfer.discard()
        if is_last_round or not resumed:
            raise WrongChecksum(found)
    flush_to_disk(transfer.part)
    transfer.part.replace(target)
    transfer.discard()


class _Transfer:
    def __init__(self, url: str, target: Path, may_be_page: bool, has_checksum: bool) -> None:
        self._url, self._name, self._has_checksum = url, target.name, has_checksum
        self._may_be_page = may_be_page
        self.part = target.with_name(f"{target.name}.part")
        self._version_file = target.with_name(f"{target.name}.part.version")
        self.resumed = False
        target.parent.mkdir(parents=True, exist_ok=True)

    def complete(self, first_pause_seconds: float) -> None:
        failures, furthest = 0, self._size()
        while True:
            try:
                return self._attempt()
            except _Interrupted as error:
                failures = 1 if self._size() > furthest else failures + 1
                furthest = max(furthest, self._size())
                if failures == _ATTEMPTS:
                    raise Unreachable(f"{error}, after {_ATTEMPTS} attempts") from None
                pause = max(first_pause_seconds * 2 ** (failures - 1), error.retry_after_seconds)
                pause = min(pause, _LONGEST_PAUSE_SECONDS)
                warn(f"{self._name}: {error}; trying again in {pause:g} s")
                time.sleep(pause)

    def discard(self) -> None:
        self.part.unlink(missing_ok=True)
        self._version_file.unlink(missing_ok=True)
        self.resumed = False

    def _size(self) -> int:
        return self.part.stat().st_size if self.part.exists() else 0

    def _attempt(self) -> None:
        # These are slow to import, and most commands find their files at hand.
        import requests
        import urllib3

        version = self._version_file.read_text("utf-8") if self._version_file.exists() else ""
        # With neither a version nor a checksum, nothing would show that two files were spliced.
        start = self._size() if version or self._has_checksum else 0
        # Ranges and checksums are of the file itself, not of an encoding made for the journey.
        headers = {"Accept-Encoding": "identity"}
        if start:
            headers |= {"Range": f"bytes={start}-"} | ({"If-Range": version} if version else {})
        try:
            with requests.get(
                self._url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS
            ) as response:
                self._receive(response, start, version)
        except requests.exceptions.SSLError:
            raise Unreachable(
                "no secure connection; REQUESTS_CA_BUNDLE can name your site's certificates"
            ) from None
        except (requests.Timeout, urllib3.exceptions.TimeoutError):
            raise _Interrupted("the server timed out") from None
        except requests.ConnectionError:
            raise _Interrupted("no connection") from None
        except urllib3.exceptions.HTTPError:
            raise _Interrupted("the connection broke") from None
        except requests.RequestException as error:
            raise Unreachable(type(error).__name__) from None

    def _receive(self, response: "Response", start: int, version: str) -> None:
        status, total = response.status_code, _number(response, "Content-Length")
        first_bytes = b""
        if status in PASSING_STATUSES:
            raise _Interrupted(f"HTTP {status}", _number(response, "Retry-After") or 0)
        if status in (206, 416):
            span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
            if not span or int(span[1]) != start or (version and _version(response) != version):
                self.discard()
                raise _Interrupted("the server cannot continue the earlier download")
            total, self.resumed = int(span[2]), True
        elif status == 200:  # the whole file: it has changed, or the server knows no ranges
            if not self._may_be_page and _media_type(response) in _PAGE_TYPES:
                first_bytes = response.raw.read(_SNIFFED_BYTES, decode_content=False)
                if _is_markup(first_bytes, response.headers.get("Content-Encoding")):
                    raise WebPage  # what was fetched before a session ran out is kept
            self.discard()
            self._version_file.write_text(_version(response), "utf-8")
        else:
            raise Unreachable(f"HTTP {status} {response.reason}")

        with self.part.open("ab") as part, byte_progress(self._name, total, part.tell()) as advance:
            # Not `stream`, which cannot go on with a chunked answer that `read` has begun.
            rest = iter(lambda: response.raw.read(_BLOCK_BYTES, decode_content=False), b"")
            for block in chain([first_bytes], rest):
                advance(part.write(block))
        if total is not None and self._size() != total:
            raise _Interrupted("the connection broke")


def _media_type(response: "Response") -> str:
    return response.headers.get("Content-Type", "").partition(";")[0].strip().lower()


def _is_markup(start: bytes, content_encoding: str | None) -> bool:
    """A careless server calls any file text/html."""
    if content_encoding in ("gzip", "deflate"):
        with suppress(zlib.error):
            start = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(start, _SNIFFED_BYTES)
    encoding = "utf-16" if start[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return bool(_PAGE_START.match(start.decode(encoding, "replace")))


def _version(response: "Response") -> str:
    """What If-Range can name this version of the file by. A weak ETag does not qualify."""
    etag = response.headers.get("ETag", "W/")
    return response.headers.get("Last-Modified", "") if etag.startswith("W/") else etag


def _number(response: "Response", header: str) -> int | None:
    value = response.headers.get(header, "")
    return int(value) if value.isdecimal() else None
