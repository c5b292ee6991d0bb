"""Unpacks zip files of code, local or downloaded, into the cache.

The cache key is the content's hash. A URL is requested again at each start, and the last download
is reused only if the server confirms its ETag. Comparing dates would miss a rollback.
"""

import base64
import contextlib
import hashlib
import http.client
import json
import os
import shutil
import stat
import tempfile
import time
import urllib.error
import urllib.request
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote, urlsplit, urlunsplit

from hotdesk.base import urls
from hotdesk.base.errors import UserError, note, warn
from hotdesk.environments import cache

DOWNLOAD_BYTES_MAX = 2 << 30
UNPACKED_BYTES_MAX = 4 << 30
FILES_MAX = 100_000
DEPTH_MAX = 64
DISK_RESERVE_BYTES = 256 << 20  # A download or an archive must leave this much free.
SILENCE_S_MAX = 30
DOWNLOAD_S_MAX = 3600

_BLOCK_BYTES = 4096  # The least disk space that a file or a folder takes.
_CHUNK_BYTES = 1 << 20
_PROGRESS_PERIOD_S = 5
_LINK_BYTES_MAX = 4096

_Entry = tuple[zipfile.ZipInfo, str]  # A zip entry, and its path in the cache.


def unpack(path: str) -> str:
    """Returns the folder with a local archive's content."""
    try:
        with open(path, "rb") as file:
            return _unpack(file, path)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def fetch(url: str, *, token: str | None) -> str:
    """Returns the folder with the content of the archive at an HTTP or HTTPS address."""
    etag, known = _last_download(url)
    name = urls.without_secrets(url)
    try:
        with _open(url, token, etag) as reply, _download(reply, name) as file:
            folder = _unpack(file, name)
        records = cache.folder_for("urls")
        with tempfile.NamedTemporaryFile("w", dir=records, delete=False) as record:
            json.dump({"archive": os.path.basename(folder), "etag": reply.headers["ETag"]}, record)
        os.replace(record.name, os.path.join(records, cache.key_of(url)))
    except (OSError, ValueError, http.client.HTTPException) as error:
        status = error.code if isinstance(error, urllib.error.HTTPError) else None
        if status == http.HTTPStatus.NOT_MODIFIED and etag and known:
            return known
        # The text of a ValueError would quote the URL, password and all.
        is_malformed = isinstance(error, ValueError | http.client.InvalidURL)
        cause = "it is not a proper URL" if is_malformed else getattr(error, "reason", error)
        problem = f"cannot download {name}: {f'{status} ' if status else ''}{cause}"
        earlier = f". The last download is in {only_folder(known) or known}" if known else ""
        raise UserError(f"{problem}. Check the address, or name a local copy{earlier}") from None
    return folder


def only_folder(root: str) -> str | None:
    """Returns the one folder that holds everything, as in a zip of a repository."""
    paths = [os.path.join(root, name) for name in os.listdir(root)]
    return paths[0] if len(paths) == 1 and os.path.isdir(paths[0]) else None


def _last_download(url: str) -> tuple[str | None, str | None]:
    """Returns the ETag and the folder of the last download."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        with open(cache.find("urls", cache.key_of(url)) or "") as file:
            record = json.load(file)
        if folder := cache.find("archives", record["archive"]):
            return record["etag"], folder
    return None, None


def _open(url: str, token: str | None, etag: str | None) -> http.client.HTTPResponse:
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    headers = {"User-Agent": "hotdesk", "Cache-Control": "no-cache"}
    if etag:
        headers["If-None-Match"] = etag
    request = urllib.request.Request(urlunsplit(parts._replace(netloc=host)), headers=headers)
    # Credentials do not follow a redirect, which may lead anywhere.
    if login:
        pair = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}".encode()
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(pair).decode()}")
    elif token:
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    opener = urllib.request.build_opener(_Redirects)
    reply: http.client.HTTPResponse = opener.open(request, timeout=SILENCE_S_MAX)
    return reply


class _Redirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(
        self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str
    ) -> urllib.request.Request | None:
        if urlsplit(newurl).scheme not in ("https", req.type):
            raise urllib.error.URLError("it redirects to a less safe protocol")
        fp.close()  # urllib would read the redirect's body into memory, however long.
        return super().redirect_request(req, fp, code, msg, headers, newurl)


@contextlib.contextmanager
def _download(reply: http.client.HTTPResponse, name: str) -> Iterator[IO[bytes]]:
    folder = cache.folder_for("archives")
    began = shown = time.monotonic()
    note(f"downloading {name}")
    with tempfile.TemporaryFile(dir=folder) as file:
        while chunk := reply.read1(_CHUNK_BYTES):
            ahead = len(chunk) + (reply.length or 0)
            if file.tell() + ahead > DOWNLOAD_BYTES_MAX:
                raise _over_limit(name, f"is over {DOWNLOAD_BYTES_MAX >> 30} GiB")
            _require_disk_space(folder, ahead, name)
            file.write(chunk)
            if (now := time.monotonic()) > began + DOWNLOAD_S_MAX:
                raise TimeoutError(f"it took over {DOWNLOAD_S_MAX} s")
            if now > shown + _PROGRESS_PERIOD_S:
                shown = now
                note(f"downloading {name}: {file.tell() >> 20} MiB so far")
        if reply.length:
            raise ConnectionError("the server stopped before the end")
        file.seek(0)
        yield file


def _over_limit(name: str, how: str) -> UserError:
    return UserError(f"{name} {how}, the limit for an archive. Unpack it, and name the folder")


def _require_disk_space(folder: str, size_bytes: int, name: str) -> None:
    if size_bytes + DISK_RESERVE_BYTES > shutil.disk_usage(folder).free:
        raise UserError(
            f"{name} would leave less than {DISK_RESERVE_BYTES >> 20} MiB free in {folder}. Make "
            "room, or set HOTDESK_CACHE_DIR to a folder on another disk"
        )


def _unpack(file: IO[bytes], name: str) -> str:
    digest = hashlib.sha256()
    while chunk := file.read(_CHUNK_BYTES):
        digest.update(chunk)

    def build(folder: str) -> None:
        try:
            with zipfile.ZipFile(file) as archive:
                links = _write_all(archive, _check_entries(archive, folder, name))
            _remove_escaping_links(links, folder, name)
        except UserError:
            raise
        except Exception as error:  # Each method of compression has errors of its own.
            raise UserError(f"cannot unpack {name}: {error}. It must be a sound zip file") from None

    return cache.provide("archives", cache.key_of(digest.hexdigest()), name, build)


def _check_entries(archive: zipfile.ZipFile, folder: str, name: str) -> list[_Entry]:
    """Checks the limits, and returns what to write. `zipfile` never exceeds a declared size."""
    entries: list[_Entry] = []
    paths: set[str] = set()
    for entry in archive.infolist():
        path = entry.filename.replace("\\", "/")  # As some Windows tools write it.
        parts = [part for part in path.split("/") if part not in ("", ".")]
        if path.startswith("/") or ".." in parts:
            raise UserError(f"{name} holds {path[:200]!r}, which is outside it. Pack it again")
        if len(parts) > DEPTH_MAX:
            raise _over_limit(name, f"has folders over {DEPTH_MAX} deep")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            # With other methods, `zipfile` expands each block in memory with no bound.
            raise UserError(f"{name} is not compressed with deflate. Pack it again with `zip -r`")
        if parts and parts[0] != "__MACOSX":
            entries.append((entry, os.path.join(folder, *parts)))
            paths.update("/".join(parts[: depth + 1]) for depth in range(len(parts)))
        if max(len(entries), len(paths)) > FILES_MAX:
            raise _over_limit(name, f"holds over {FILES_MAX:,} files")
    size_bytes = sum(entry.file_size for entry, _ in entries)
    if size_bytes > UNPACKED_BYTES_MAX:
        raise _over_limit(name, f"unpacks to over {UNPACKED_BYTES_MAX >> 30} GiB")
    _require_disk_space(folder, size_bytes + len(paths) * _BLOCK_BYTES, name)
    return entries


def _write_all(archive: zipfile.ZipFile, entries: list[_Entry]) -> list[str]:
    """Writes the entries, and returns the symlinks. Those go last, so no write follows one."""
    links: list[_Entry] = []
    for entry, path in entries:
        is_folder = entry.filename.endswith(("/", "\\"))
        os.makedirs(path if is_folder else os.path.dirname(path), exist_ok=True)
        if stat.S_ISLNK(entry.external_attr >> 16):
            links.append((entry, path))
        elif not is_folder:
            with archive.open(entry) as source, open(path, "wb") as target:
                shutil.copyfileobj(source, target)
            if entry.external_attr >> 16 & stat.S_IXUSR:
                os.chmod(path, 0o755)
    for entry, path in links:
        with archive.open(entry) as source:
            os.symlink(source.read(_LINK_BYTES_MAX), path)
    return [path for _, path in links]


def _remove_escaping_links(links: list[str], folder: str, name: str) -> None:
    """Removes links that lead outside. Not an error: a packed virtual environment has some."""
    root = Path(os.path.realpath(folder))
    for link in [each for each in links if not Path(os.path.realpath(each)).is_relative_to(root)]:
        os.unlink(link)
        shown = os.path.relpath(link, folder)[:200]
        warn(f"{name}: leaving out the link {shown!r}, which leads outside. Pack the file itself")
