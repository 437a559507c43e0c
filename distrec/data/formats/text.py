"""Reads a text file as blocks of complete UTF-8 lines, for any compression and line ending."""

import codecs
import io
import lzma
import os
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from distrec.core import storage
from distrec.core.errors import InputError
from distrec.data.sources.listing import FileInfo

SAMPLE_BYTES = 2**18
BLOCK_BYTES = 2**22
MAX_RECORD_BYTES = 2**24
BOM = codecs.BOM_UTF8
# A line without data: blank, a Markdown fence, or an SQL client's row count.
NON_DATA_LINE_PATTERN = r"^\s*(?:(?:```\w*|~~~\w*|\(\d+ rows?(?: affected)?\))\s*)?$"


class ByteRange(NamedTuple):
    """The byte range of complete records in a file, and the number of its first line."""

    start: int
    stop: int
    line: int


def _open_only_member(file: Any) -> Any:
    archive = zipfile.ZipFile(file)
    members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
    if len(members) != 1:
        raise zipfile.BadZipFile(f"the archive holds {len(members)} files; unpack it and name one")
    return archive.open(members[0])


DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": lambda file: pa.CompressedInputStream(file, "gzip"),
    ".bz2": lambda file: pa.CompressedInputStream(file, "bz2"),
    ".zst": lambda file: pa.CompressedInputStream(file, "zstd"),
    ".lz4": lambda file: pa.CompressedInputStream(file, "lz4"),
    ".xz": lzma.open,
    ".zip": _open_only_member,
}
DECOMPRESSORS |= {".gzip": DECOMPRESSORS[".gz"], ".zstd": DECOMPRESSORS[".zst"]}


def _get_decompressor(file: FileInfo) -> Callable[[Any], Any] | None:
    return DECOMPRESSORS.get(os.path.splitext(file.path)[1].lower())


def estimate_uncompressed_size(file: FileInfo) -> int:
    return file.size * (5 if _get_decompressor(file) else 1)


def _is_utf8(encoding: str | None) -> bool:
    return codecs.lookup(encoding or "utf-8").name == "utf-8"


def is_seekable(file: FileInfo, encoding: str | None) -> bool:
    return _is_utf8(encoding) and not _get_decompressor(file)


def build_encoding_error(location: str, encoding: str | None) -> InputError:
    return InputError(
        f"{location} is not {(encoding or 'utf-8').upper()} text: save it as UTF-8, or name its encoding, "
        "as in --set read.encoding=cp1252 or --set read.encoding=utf-16 (for the item file, read.items_encoding)"
    )


@contextmanager
def open_text(file: FileInfo, encoding: str | None) -> Iterator[Any]:
    decompress = _get_decompressor(file)
    try:
        with storage.translate_errors(file.path), ExitStack() as stack:
            if file.is_small:
                stream: Any = io.BytesIO(file.read_bytes())
            else:
                stream = stack.enter_context(storage.get_filesystem(file.path).open(file.path, block_size=BLOCK_BYTES))
            if decompress and file.size:
                stream = stack.enter_context(decompress(stream))
            if not _is_utf8(encoding):
                stream = pa.transcoding_input_stream(pa.input_stream(stream, compression=None), encoding, "utf-8")
            yield stream
    except UnicodeError:
        raise build_encoding_error(file.path, encoding) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if not decompress:
            raise
        raise InputError(f"{file.path} cannot be decompressed, and may be truncated or damaged: {error}") from None


def normalize_newlines(data: bytes) -> bytes:
    if b"\r" not in data:
        return data
    # Replacing one byte is several times quicker than replacing two.
    codes = np.frombuffer(data, np.uint8)
    if not ((codes[:-1] == ord("\r")) & (codes[1:] != ord("\n"))).any():
        return data.replace(b"\r", b"") + (b"\n" if data.endswith(b"\r") else b"")
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def count_lines(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def find_last_line_end(data: bytes) -> int:
    return data.rfind(b"\n") + 1


def _read_chunks(stream: Any, size: int, remaining: int) -> Iterator[bytes]:
    """Yield up to `remaining` bytes of `stream`, with every line terminated by a newline."""
    last = b""
    while chunk := stream.read(min(size, remaining)):
        remaining -= len(chunk)
        if not last:
            yield normalize_newlines(chunk.removeprefix(BOM))
        else:
            yield normalize_newlines(chunk.removeprefix(b"\n") if last == b"\r" else chunk)
        last = chunk[-1:]
    if last not in b"\r\n":
        yield b"\n"


def iter_blocks(
    file: FileInfo,
    encoding: str | None,
    sample: bool,
    find_end: Callable[[bytes], int] = find_last_line_end,
    skip: int = 0,
    byte_range: ByteRange | None = None,
) -> Iterator[tuple[range, bytes]]:
    """Yield each block's line numbers and bytes. `find_end` returns the end of the last complete record."""

    def validate_block(block: bytes) -> tuple[range, bytes]:
        try:
            if not block.isascii():
                block.decode()
        except UnicodeDecodeError as error:
            raise build_encoding_error(
                f"{file.path}, line {line + count_lines(block[: error.start])}", encoding
            ) from None
        return range(line, line + count_lines(block)), block

    start, stop, line = byte_range or (0, sys.maxsize, 1)
    rest = b""
    with open_text(file, encoding) as stream:
        if start:
            stream.seek(start)
        for chunk in _read_chunks(stream, SAMPLE_BYTES if sample else BLOCK_BYTES, stop - start):
            rest += chunk
            while line <= skip and b"\n" in rest:
                line, rest = line + 1, rest.partition(b"\n")[2]
            end = find_end(rest)
            if len(rest) - end > MAX_RECORD_BYTES or (end and rest.find(b"\n") > MAX_RECORD_BYTES):
                raise InputError(
                    f"{file.path}, line {line}: a record is longer than the limit of {MAX_RECORD_BYTES >> 20} MiB. "
                    "Is a quote never closed, or is this one JSON document instead of JSON Lines?"
                )
            if end:
                lines, block = validate_block(rest[:end])
                yield lines, block
                line, rest = lines.stop, rest[end:]
    if rest:
        yield validate_block(rest)
