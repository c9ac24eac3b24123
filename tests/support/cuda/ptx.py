"""Runs PTX one thread at a time. It knows only the instructions that our kernels use."""

import operator
import re
import struct

_OPERATIONS = {
    **dict.fromkeys(("mov", "cvt", "cvta"), lambda a: a),
    **dict.fromkeys(("mad", "fma"), lambda a, b, c: a * b + c),
    **{name: getattr(operator, name) for name in ("add", "mul", "xor", "ge", "ne", "lt")},
    "and": operator.and_,
    "shr": operator.rshift,
}


def run_thread(source, kernel, arguments, memory, block, thread, blocks, threads):
    """`memory` has a word or a counter for each address."""
    header, body = re.search(
        rf"\.entry {kernel}\((.*?)\)\s*\{{(.*?)\}}", source, re.DOTALL
    ).groups()
    lines = [it.strip() for it in re.split(r"[;:]", body) if it.strip() and ".reg" not in it]
    values = dict(zip(re.findall(r"(\w+)(?:,|$)", header), arguments, strict=True))
    values |= {"%ctaid.x": block, "%tid.x": thread, "%nctaid.x": blocks, "%ntid.x": threads}

    def value(word):
        return values[word] if word in values else int(word.replace("0f", "0x"), 0)

    at = 0
    while True:
        words, at = re.findall(r"[@%\w.]+", lines[at]), at + 1
        if words[0].isupper() or (words[0][0] == "@" and not values[words.pop(0)[1:]]):
            continue
        (name, *parts), operands = words[0].split("."), words[1:]
        if name == "ret":
            return
        if name == "bra":
            at = lines.index(operands[0])
        elif name == "ld":
            found = value(operands[1])
            values[operands[0]] = found if parts[0] == "param" else memory[found]
        elif name in ("st", "red"):
            address, word = map(value, operands)
            memory[address] = word + (memory[address] if name == "red" else 0)
        else:
            result = _OPERATIONS[parts[0] if name == "setp" else name](*map(value, operands[1:]))
            values[operands[0]] = _as_type(result, parts)


def _as_type(result, parts):
    kind = "u64" if "wide" in parts else next(it for it in parts if it[1:].isdecimal())
    if kind == "f32":
        return struct.unpack("f", struct.pack("f", result))[0]
    return int(result) % (1 << int(kind[1:]))
