"""JSON on one line, for an event or a JSONL file."""

import msgspec


def encode_line(content: object) -> bytes:
    json = msgspec.json.encode(content)
    # JSON allows these three raw, but clients that use `str.splitlines` would cut a line at them.
    for character in "" if json.isascii() else "\x85\u2028\u2029":
        json = json.replace(character.encode(), b"\\u%04x" % ord(character))
    return json
