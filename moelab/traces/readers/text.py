"""Reading JSON and base64 a piece at a time, so that neither is ever in memory twice."""

import binascii
import io
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from moelab.traces.format import whole_as_int

_PIECE = 1 << 20
_GAP = re.compile(r"[\s,\ufeff]*")  # files joined by `cat` keep their BOMs
_FIELD = re.compile(r'"?(nrlre1:|k05VTVBZ)')  # how NeMo RL's string, and base64 of a .npy file, begin
_VALUE = re.compile(r'"?([\w:+/=]+)"?')


def records(file: BinaryIO) -> Iterator[dict[str, Any]]:
    """The objects in one JSON object, a list of them, or lines of either.

    The text of a `routed_experts` field, saved by itself, becomes an object with that field.
    """
    decoder = json.JSONDecoder(parse_float=whole_as_int)
    text, at, in_list, number = "", 0, False, 1
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    with io.TextIOWrapper(file, encoding) as stream:
        while True:
            at = _GAP.match(text, at).end()  # type: ignore[union-attr]  # it matches "" too
            if at == len(text):
                text, at = stream.read(_PIECE), 0
                if not text:
                    break
            elif text[at] == ("]" if in_list else "["):
                at, in_list = at + 1, not in_list
            elif text[at] != "{":
                if len(text) - at < 20:
                    text, at = text[at:] + stream.read(20), 0
                if _FIELD.match(text, at) and text.find("\n", at) < 0:
                    text, at = text[at:] + stream.readline() + "\n", 0
                if not (_FIELD.match(text, at) and (value := _VALUE.match(text, at))):
                    raise ValueError(f"record {number} must be a JSON object, got {text[at : at + 20]!r}")
                at, number = value.end(), number + 1
                yield {"routed_experts": value[1]}
            else:
                try:
                    record, at = decoder.raw_decode(text, at)
                except json.JSONDecodeError as error:
                    cut_short = error.pos > len(text) - 16 or error.msg.startswith("Unterminated")
                    # Doubling keeps the time linear, however long a record is.
                    if not (more := cut_short and stream.read(max(_PIECE, len(text) - at))):
                        reason = error.msg.removesuffix(" at").removesuffix(" starting")
                        raise ValueError(f"record {number} is cut short or damaged ({reason})") from None
                    text, at, more = text[at:] + more, 0, ""
                else:
                    if at > _PIECE:
                        text, at = text[at:], 0
                    number += 1
                    yield record
    if in_list:
        raise ValueError("it is truncated: its JSON list does not end")


class Base64:
    """The bytes that a string encodes, as a file."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise ValueError(f"routed_experts must be a base64 string, got {text!r:.80}")
        if len(text) % 4:
            raise ValueError("routed_experts is truncated, or is not base64")
        self.text, self.at = text, 0
        self.size = len(text) // 4 * 3 - text[-2:].count("=")

    def peek(self, size: int) -> bytes:
        piece = self.text[self.at // 3 * 4 : -(-(self.at + size) // 3) * 4]
        try:
            return binascii.a2b_base64(piece, strict_mode=True)[self.at % 3 :][:size]
        except ValueError as error:
            raise ValueError(f"routed_experts is not base64 ({error})") from None

    def read(self, size: int) -> bytes:
        data = self.peek(size)
        self.at += len(data)
        return data

    def tell(self) -> int:
        return self.at
