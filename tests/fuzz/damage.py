"""Ways to spoil a file: as disks and copies do, and in its structure, under a good checksum."""

import contextlib
import copy
import io
import itertools
import json
import math
import pickle
import pickletools
import zlib


def spoil_bytes(rng, content, other):
    """`content`, damaged at a random place, perhaps with parts of the file `other`."""
    start, length = rng.randrange(len(content)), rng.choice([1, 8, 64, 512, 4096])
    head, hit, tail = content[:start], content[start : start + length], content[start + length :]
    flipped = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 20])):
        flipped[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    header_length = rng.choice([0, 2, start, 10**8, 10**8 + 1, 2**63]).to_bytes(8, "little")
    return rng.choice(
        [
            head,
            bytes(flipped),
            head + bytes(len(hit)) + tail,
            head + rng.randbytes(len(hit)) + tail,
            head + tail,
            head + hit + hit + tail,
            head + tail[: len(hit)] + hit + tail[len(hit) :],
            head + other[start:],
            head + other[start : start + length] + tail,
            content + other,
            header_length + content[8:],
        ]
    )


#: In JSON, since Python could not write some of them.
_EXTREMES = {
    "<deep list>": "[" * 100_000 + "]" * 100_000,
    "<deep dict>": '{"tuple":' * 50_000 + "[]" + "}" * 50_000,
    "<just too deep>": '{"dict":[[0,' * 102 + "0" + "]]}" * 102,
    "<long number>": "9" * 5000,
    "<huge shape>": "[" + ",".join(["9" * 4000] * 2000) + "]",
    "<long shape>": "[" + ",".join(["2"] * 100_000) + "]",
    "<long name>": '"' + "x" * 100_000 + '"',
}
_NUMBERS = [0, 1, -1, 2, 625, 10**6, 2**31, 2**40, 2**62, 2**64, 10**400, 0.5, math.nan, math.inf]
_ODD_VALUES = [
    *(None, True, "", "x", "\ud800", "F64", "BOOL", "U16", "cuda:7", "O", "<U1", "|S0", "<M8[x]"),
    *([], {}, [[]], [0, 2**60], [2**20, 2**20], [1] * 65, [-1], ["a", 10**10], [None, None]),
    *({"dict": []}, {"tuple": []}, {"set": [[]]}, {"scalar": ["U8", 256]}, {"size": ["x"]}),
    *_NUMBERS,
    *_EXTREMES,
]


def spoil_json(rng, value):
    """The text of `value` after a few of its parts have been replaced, moved, copied or dropped."""
    root = [value]
    for _ in range(rng.choice([1, 1, 1, 3])):
        places = list(_places(rng, root))
        (holder, key), (source, source_key) = rng.choice(places), rng.choice(places)
        borrowed, chance = copy.deepcopy(source[source_key]), rng.random()
        if chance < 0.1 and holder is not root:
            del holder[key]
        elif chance < 0.2 and isinstance(holder, list):
            holder.insert(key, copy.deepcopy(holder[key]))
        elif chance < 0.4:
            holder[key] = borrowed
        elif chance < 0.7 and type(holder[key]) is int:
            holder[key] = rng.choice([holder[key] - 1, holder[key] + 1, *_NUMBERS])
        else:
            holder[key] = copy.deepcopy(rng.choice(_ODD_VALUES))
    text = json.dumps(root[0])
    for name, extreme in _EXTREMES.items():
        text = text.replace(f'"{name}"', extreme)
    return text


def _places(rng, holder):
    """Each container and key. A long list gives a sample, or it would draw all of the damage."""
    keys = list(holder) if isinstance(holder, dict) else list(range(len(holder)))
    for key in keys if len(keys) < 50 else [*rng.sample(keys, 2), keys[-1]]:
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(rng, holder[key])


def spoil_structure(rng, content):
    """A safetensors file with a damaged header, and the checksum that docs/formats.md asks for."""
    end = 8 + int.from_bytes(content[:8], "little")
    header, data = json.loads(content[8:end]), content[end:]
    metadata = header["__metadata__"]
    inner = metadata.keys() & {"treadle.structure", "treadle.flow.contents"}
    chance = rng.random()
    if inner and chance < 0.6:
        (key,) = inner
        metadata[key] = spoil_json(rng, json.loads(metadata[key]))
        text = json.dumps(header)
    elif chance < 0.75:
        text, data = _resize_an_array(rng, header, data)
    else:
        text = spoil_json(rng, header)
    with contextlib.suppress(Exception):  # A header may be too broken to have a checksum.
        text = _with_checksum(json.loads(text), data) if len(text) < 10**7 else text
    return len(text).to_bytes(8, "little") + text.encode() + data


def _resize_an_array(rng, header, data):
    """Give one array another shape, and move the others so that the container stays valid."""
    entries = sorted((x for x in header.values() if "shape" in x), key=lambda x: x["data_offsets"])
    chosen = rng.choice(entries)
    (start, stop), count = chosen["data_offsets"], math.prod(chosen["shape"])
    shapes = [[], [0], [1], [count + 1], [count, 1], [0, 2**40], [2**40], chosen["shape"][::-1]]
    chosen["shape"] = rng.choice(shapes)
    size = math.prod(chosen["shape"]) * (stop - start) // max(count, 1)
    chosen["data_offsets"] = [start, start + size]
    for entry in entries[entries.index(chosen) + 1 :]:
        entry["data_offsets"] = [x + size - (stop - start) for x in entry["data_offsets"]]
    return json.dumps(header), data[:start] + rng.randbytes(min(size, 10**5)) + data[stop:]


def _with_checksum(header, data):
    metadata = header["__metadata__"]
    if "treadle.flow.contents" in metadata:
        crc = zlib.crc32(metadata["treadle.flow.contents"].encode())
        metadata["treadle.flow.checksum"] = f"{crc:08x}"
    elif "treadle.structure" in metadata:
        crc = zlib.crc32(metadata["treadle.structure"].encode())
        for name in sorted(header.keys() - {"__metadata__"}):
            entry = header[name]
            crc = zlib.crc32(json.dumps([name, entry["dtype"], entry["shape"]]).encode(), crc)
            crc = zlib.crc32(data[slice(*entry["data_offsets"])], crc)
        metadata["treadle.checksum"] = f"{crc:08x}"
    return json.dumps(header)


_ODD_INSTRUCTIONS = [
    *(
        pickle.dumps(x, 2)[2:-1]
        for x in [*_NUMBERS, None, "", "cuda:7", (), (2**40, 2**40), [], {}]
    ),
    b")" + b"\x85" * 100_000,  # a deep tuple
    b")" + b"q\xffh\xff\x86" * 90,  # a tuple of 2**90 parts
    b"]q\xffh\xffa",  # a list that holds itself
    b"r\xff\xff\xff\xff",  # a far place in the memo
    b"\x8e" + (2**40).to_bytes(8, "little"),  # bytes that are not there
    *(b"c" + name + b"\n" for name in (b"torch\nSize", b"numpy\nndarray", b"os\ngetcwd")),
]


def spoil_pickle(rng, content, skipping=0):
    """`content` with a few instructions of a pickle replaced, copied or dropped."""
    file = io.BytesIO(content)
    for _ in range(skipping + 1):
        starts = [position for _, _, position in pickletools.genops(file)]
    parts = [content[start:stop] for start, stop in itertools.pairwise(starts)]
    numbers = [i for i, part in enumerate(parts) if part[:1] == b"K"]
    for _ in range(rng.choice([1, 1, 1, 3])):
        if rng.random() < 0.4:
            parts[rng.choice(numbers)] = pickle.dumps(rng.choice([*range(9), *_NUMBERS]), 2)[2:-1]
        else:
            i, odd = rng.randrange(len(parts)), rng.choice(_ODD_INSTRUCTIONS)
            parts[i] = rng.choice([b"", parts[i] * 2, rng.choice(parts), odd, odd, parts[i] + odd])
    return content[: starts[0]] + b"".join(parts) + content[starts[-1] :]
