"""Decodes a file to lines."""

import codecs
import io
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, filterfalse, islice
from typing import IO

from chardetng_py import EncodingDetector

from shotcaller.errors import escape_control_characters, format_option

logger = logging.getLogger(__name__)

MAX_LINE_LENGTH = 64_000_000  # characters
MAX_SAMPLED_LINES = 10_000
MAX_SAMPLE_BYTES = 2**15
SAMPLE_CONTEXT_BYTES = 20  # of ASCII text before the first other byte of a line
NON_ASCII = re.compile(r"[^\0-\x7f]")
POUND_SIGN = re.compile(rb"(?<![A-Za-z\x80-\xff])\xa3(?![A-Za-z\x80-\xff])")  # in Windows-1252, outside a word
# The detector uses the WHATWG names, which stand for these supersets of Python's codecs with the same names.
CODEC_NAMES = {"Shift_JIS": "cp932", "EUC-KR": "cp949", "Big5": "cp950"}

# A decoder works on whole blocks, so its exception does not identify the line. This handler marks the line instead.
MARKING_ERROR_HANDLER = "shotcaller.mark"
UNDECODABLE_MARKER = "\udfff"
codecs.register_error(MARKING_ERROR_HANDLER, lambda error: (UNDECODABLE_MARKER, error.end))


@dataclass
class SourceFile:
    """The file called `name`, which `open_stream` reads from the start on each call.

    `legacy_encoding` replaces the detected encoding if the file is not Unicode.
    """

    name: str
    open_stream: Callable[[], AbstractContextManager[IO[bytes]]]
    legacy_encoding: str | None = None
    max_line_length: int = MAX_LINE_LENGTH
    _encoding: str | None = field(default=None, init=False)

    def iter_lines(self) -> Iterator[str]:
        """Yield the decoded lines. Raise `ValueError` with the number of a line that is undecodable or too long."""
        ascii_line_count = 0
        if not self._encoding:
            # The encoding is irrelevant up to the first line that is not ASCII, so a file needs no separate pass.
            raw_lines = self._decode_lines("latin-1")
            for line in raw_lines:
                if not line.isascii() or (not ascii_line_count and "\0" in line):
                    self._encoding = self._resolve_encoding(line, raw_lines, is_first_line=not ascii_line_count)
                    break
                ascii_line_count += 1
                yield line
            else:
                return
        for line in islice(self._decode_lines(self._encoding), ascii_line_count, None):
            yield line.removeprefix("\ufeff")  # concatenated files have several byte-order marks

    def iter_nonblank_lines(self) -> Iterator[str]:
        """Yield the decoded lines that contain more than whitespace."""
        return filter(str.strip, self.iter_lines())

    def _resolve_encoding(self, line: str, following_lines: Iterable[str], *, is_first_line: bool) -> str:
        """Return the encoding of a file that is ASCII before `line`. The lines were decoded as Latin-1."""
        if is_first_line:
            with self.open_stream() as stream:
                declared_encoding = json.detect_encoding(stream.read(4))  # "utf-8" if the first bytes declare none
            if declared_encoding != "utf-8":
                return declared_encoding
        sample_lines = _sample_lines(chain([line], following_lines))
        detector = EncodingDetector()
        detector.feed(b"".join(sample_lines), last=False)
        encoding = detector.guess(tld=_get_region_hint(sample_lines), allow_utf8=True)
        # Where UTF-8 is damaged or mixed with another encoding, decoding it strictly reports the offending line.
        if encoding == "UTF-8" or (not self.legacy_encoding and _is_mostly_utf8(sample_lines)):
            return "utf-8"
        if self.legacy_encoding:
            return self.legacy_encoding
        encoding = CODEC_NAMES.get(encoding, encoding)
        excerpt = sample_lines[0].decode(encoding, "replace")[:60].strip()
        notice = f"{self.name} is not UTF-8, and is read as {encoding} ({excerpt!r})"
        logger.warning("%s; %s overrides that.", escape_control_characters(notice), format_option("encoding"))
        return encoding

    def _decode_lines(self, encoding: str) -> Iterator[str]:
        # Line endings become \n inside cells too, so a file that was saved on Windows gives the same prompts.
        with self.open_stream() as stream, io.TextIOWrapper(stream, encoding, MARKING_ERROR_HANDLER) as text:
            lines = iter(partial(text.readline, self.max_line_length + 1), "")
            for line_number, line in enumerate(lines, 1):
                if len(line) > self.max_line_length:
                    raise ValueError(
                        f"line {line_number} is longer than the limit of {self.max_line_length:,} characters"
                    )
                if UNDECODABLE_MARKER in line:
                    raise ValueError(
                        f"line {line_number} is not text in {encoding}, so save the file as UTF-8, "
                        f"or set {format_option('encoding')}"
                    )
                yield line


def _sample_lines(lines: Iterable[str]) -> list[bytes]:
    """Return the bytes of the first `lines` that are not ASCII, each from shortly before its first such byte."""
    sample_lines = []
    remaining_bytes = MAX_SAMPLE_BYTES
    for line in filterfalse(str.isascii, islice(lines, MAX_SAMPLED_LINES)):
        start = max(0, next(NON_ASCII.finditer(line)).start() - SAMPLE_CONTEXT_BYTES)
        sample_lines.append(line[start : start + remaining_bytes].encode("latin-1"))
        remaining_bytes -= len(sample_lines[-1])
        if not remaining_bytes:
            break
    return sample_lines


def _get_region_hint(lines: list[bytes]) -> bytes | None:
    """Return a Western domain if most of `lines` have a pound sign, which the detector would take for a Polish Ł."""
    return b"uk" if 2 * sum(bool(POUND_SIGN.search(line)) for line in lines) >= len(lines) else None


def _is_mostly_utf8(lines: list[bytes]) -> bool:
    return 2 * sum("\ufffd" not in line.decode(errors="replace") for line in lines) >= len(lines)
