"""Files as tar archives, which is how they enter and leave a container."""

import io
import tarfile
import time
from collections.abc import Iterator, Mapping
from typing import IO

from localrl.envs.protocol import EnvFailure
from localrl.envs.terminal.jobs import Entry, Files, as_bytes

_TYPES = {"file": tarfile.REGTYPE, "folder": tarfile.DIRTYPE, "link": tarfile.SYMTYPE}


def packed(files: Files, headers: Mapping[str, tarfile.TarInfo], owner: tuple[int, int]) -> bytes:
    """A file with no header is new, and belongs to `owner`. Links come last, so that nothing is written through one."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for path, entry in sorted(files.items(), key=lambda item: (item[1].kind == "link", item[0])):
            header = tarfile.TarInfo(path.lstrip("/"))
            header.type, header.mode = _TYPES[entry.kind], 0o755 if entry.kind == "folder" else entry.mode
            (header.uid, header.gid), header.mtime = owner, int(time.time())
            if known := headers.get(path):
                header.uid, header.gid, header.mtime, header.mode = known.uid, known.gid, known.mtime, known.mode
            content = as_bytes(entry.content) if entry.kind == "file" else b""
            header.size, header.linkname = len(content), entry.content if entry.kind == "link" else ""
            archive.addfile(header, io.BytesIO(content))
    return stream.getvalue()


def unpacked(stream: IO[bytes], largest: int) -> Iterator[tuple[str, Entry, tarfile.TarInfo]]:
    """The plain files, folders and links of one or more archives in a row. A file over `largest` has no content."""
    if not stream.seek(0, io.SEEK_END):
        return
    stream.seek(0)
    try:
        with tarfile.open(fileobj=stream, mode="r:", ignore_zeros=True) as archive:
            for header in archive:
                path = "/" + header.name.lstrip("/")
                if header.isdir():
                    yield path, Entry("folder", 0, ""), header
                elif header.issym():
                    yield path, Entry("link", 0, header.linkname), header
                elif (header.isfile() or header.islnk()) and (file := archive.extractfile(header)):
                    content = file.read(largest + 1) if header.size <= largest else b""
                    yield path, Entry("file", header.mode, content.decode("latin-1")), header
    except (tarfile.TarError, KeyError, RecursionError) as error:
        raise EnvFailure(f"The container's files cannot be read: {error}") from None
