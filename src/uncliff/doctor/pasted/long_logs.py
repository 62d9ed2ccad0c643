"""Reduces a log of any size to the lines that matter, in one pass and bounded memory.

Both ends are kept whole. Between them, a line is kept if it holds a keyword and few lines like it came before.
Each word has its own allowance, so a million warnings of one kind cannot crowd out a single one of another.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import compress, pairwise

from uncliff.doctor.pasted.messages import MESSAGES
from uncliff.doctor.pasted.passage import Line
from uncliff.system.variables import VARIABLES

MOST_OPERATIONS = 2000  # Distinct ones.
_END_CHARACTERS = 2**16
_OF_ONE_SHAPE = 16
_OF_ONE_WORD = 64
_CONTEXT_LINES = 2
_LONGEST_LINE = 4096
_OVERLAP = 512

# A line's shape is its letters in lower case: lines that differ only in numbers have the same.
_LETTERS = bytes(
    byte if byte == 10 else byte | 32 if byte < 128 and chr(byte).isalpha() else 32 for byte in range(256)
)
_DIGITS = b"0123456789"
_POINTER = re.compile(rb"0x[0-9a-f]+")
_RECORD_START = re.compile(rb" (?=MIOpen\(HIP\)|MIOpenDriver |rocblas-bench |hipblaslt-bench )")
_COMMANDS = (b"MIOpenDriver conv", b"rocblas-bench ", b"hipblaslt-bench ")
_SOLVER_TIME = re.compile(rb"[=;]([\w<>-]{1,80}):([0-9.e+]{1,14}),")

# Words of the tools' listings, and of messages that span lines.
_LISTING_WORDS = """
agent marketing gfx hsa pytorch tensorflow torch available availabledevices lnksta lnkcap controller sclk mhz smi
bandwidth docker podman kfd groups uname microsoft dkms pro rocm hipconfig platform radeon instinct geforce unset
mps throughput microbenchmark dtype batch elapsed nan dataloader nccldevkernel ncclkernel hiplaunchkernel self
cudalaunchkernel naive lsmod status unmet sys aten offloaded dedicated peak
"""


def relevant_lines(blocks: Iterable[str]) -> list[Line]:
    kept, size = _LineFilter(), 0
    tail: list[tuple[int, list[bytes]]] = []
    for first, pieces, is_one_line in _batches(blocks):
        whole = 0
        while size < _END_CHARACTERS and whole < len(pieces):
            size += len(pieces[whole]) + 8
            whole += 1
        kept.take(first, pieces, is_one_line, whole)
        tail = [] if is_one_line else [*tail[-1:], (first, pieces)]
    room = _END_CHARACTERS
    for first, pieces in reversed(tail):
        for index in reversed(range(len(pieces))):
            if (room := room - len(pieces[index]) - 8) < 0:
                return kept.lines()
            if not any(command in pieces[index] for command in _COMMANDS):
                kept.keep((first + index, 0), pieces[index])
    return kept.lines()


def _batches(blocks: Iterable[str]) -> Iterator[tuple[int, list[bytes], bool]]:
    """Yields a first line's number, with either whole lines or the pieces of one long line."""
    number, rest = 1, b""
    for block in blocks:
        *lines, rest = (rest + block.encode(errors="replace")).split(b"\n")
        start = 0
        if max(map(len, lines), default=0) > _LONGEST_LINE:
            for index in [index for index, line in enumerate(lines) if len(line) > _LONGEST_LINE]:
                if start < index:
                    yield number + start, lines[start:index], False
                yield number + index, _pieces(lines[index]), True
                start = index + 1
        if start < len(lines):
            yield number + start, lines[start:], False
        number += len(lines)
        if len(rest) > _LONGEST_LINE:
            *pieces, rest = _pieces(rest)
            yield number, pieces, True
    yield number, [rest], True


def _pieces(line: bytes) -> list[bytes]:
    pieces = []
    for record in _RECORD_START.split(line):
        starts = range(0, max(len(record) - _OVERLAP, 1), _LONGEST_LINE - _OVERLAP)
        pieces += [record[start : start + _LONGEST_LINE] for start in starts]
    return pieces


class _LineFilter:
    def __init__(self) -> None:
        self._allowances = dict.fromkeys(_LISTING_WORDS.encode().split(), _OF_ONE_WORD)
        self._listing_words = set(self._allowances)
        # A message's words are common, so its own pattern decides.
        self._patterns: dict[bytes, list[re.Pattern[bytes]]] = defaultdict(list)
        patterns = [(message.words.split(), message.pattern.replace(" ", r"\s+")) for message in MESSAGES]
        patterns += [([max(re.findall("[a-z]+", name.lower()), key=len)], name) for name in VARIABLES]
        for words, pattern in patterns:
            for word in words:
                self._patterns[word.encode()].append(re.compile(pattern.encode()))
        self._matches: Counter[re.Pattern[bytes]] = Counter()
        self._shapes: Counter[bytes] = Counter()
        self._spent_shapes: set[bytes] = set()
        self._operations: dict[bytes, Line] = {}
        self._kept: dict[tuple[int, int], Line] = {}
        self._pieces_seen = self._naive_winners = 0

    def lines(self) -> list[Line]:
        places = sorted(self._kept)
        for above, place in pairwise(places):
            self._kept[place].follows_gap = place[0] > above[0] + 1 or (
                place[0] == above[0] and place[1] > above[1] + 1
            )
        return [self._kept[place] for place in places]

    def keep(self, place: tuple[int, int], text: bytes) -> Line:
        if place not in self._kept:
            self._kept[place] = Line(place[0], text.decode(errors="replace"))
        return self._kept[place]

    def take(self, first: int, pieces: list[bytes], is_one_line: bool, whole: int) -> None:
        """Keeps the pieces that matter, and the first `whole` whatever they hold."""
        seen = self._pieces_seen
        self._pieces_seen += len(pieces)

        def place(index: int) -> tuple[int, int]:
            return (first, seen + index) if is_one_line else (first + index, 0)

        text = b"\n".join(pieces)
        repeated = set()
        for command in _COMMANDS:
            for index in _holding(command, text, pieces):
                repeated.add(index)
                key = pieces[index][pieces[index].index(command) :][:_OVERLAP]
                if line := self._operations.get(key):
                    line.repeats += 1
                elif len(self._operations) < MOST_OPERATIONS or index < whole:
                    self._operations[key] = self.keep(place(index), pieces[index])
                    repeated.discard(index)
        for index in _holding(b",miopenConvolution", text, pieces):
            if self._is_notable_record(pieces[index]):
                self.keep(place(index), pieces[index])
        for index in range(whole):
            if index not in repeated:
                self.keep(place(index), pieces[index])
        for index in self._relevant(text, pieces):
            # What precedes a line may show that it is only advice.
            for each in range(max(index - _CONTEXT_LINES * (not is_one_line), 0), index + 1):
                if each not in repeated:
                    self.keep(place(each), pieces[each])

    def _is_notable_record(self, record: bytes) -> bool:
        key = record.partition(b"=")[0][-200:]
        if len(self._operations) < MOST_OPERATIONS and key not in self._operations:
            self._operations[key] = Line(0, "")
            return True
        if self._naive_winners == _OF_ONE_WORD or b"Naive" not in record:
            return False
        try:
            wins = b"Naive" in min(_SOLVER_TIME.findall(record), key=lambda solver: float(solver[1]))[0]
        except ValueError:
            return False
        self._naive_winners += wins
        return wins

    def _relevant(self, text: bytes, pieces: list[bytes]) -> Iterator[int]:
        shapes = _POINTER.sub(b"", text).translate(_LETTERS, _DIGITS).split(b"\n")
        fresh = set(shapes) - self._spent_shapes
        words = (self._listing_words | self._patterns.keys()).intersection(b" ".join(fresh).split())
        wanted = {shape for shape in fresh if not words.isdisjoint(shape.split())} if words else set()
        for index in compress(range(len(shapes)), map(wanted.__contains__, shapes)) if wanted else ():
            shape = shapes[index]
            own = words.intersection(shape.split())
            if not self._is_message(own, pieces[index]) and not self._is_listing(own, shape):
                wanted.discard(shape)
                continue
            self._shapes[shape] += 1 + len(shape) // 256
            if self._shapes[shape] >= _OF_ONE_SHAPE:
                self._spent_shapes.add(shape)
                wanted.discard(shape)
            yield index

    def _is_message(self, words: set[bytes], line: bytes) -> bool:
        for word in words:
            for pattern in self._patterns.get(word, ()):
                if pattern.search(line):
                    self._matches[pattern] += 1
                    if self._matches[pattern] >= _OF_ONE_SHAPE:
                        self._patterns[word].remove(pattern)
                    if not self._patterns[word]:
                        del self._patterns[word]
                    return True
        return False

    def _is_listing(self, words: set[bytes], shape: bytes) -> bool:
        words = words & self._listing_words
        # A shape pays only once, however many of its lines are kept.
        for word in words if shape not in self._shapes else ():
            self._allowances[word] -= 1 + len(shape) // 256
            if self._allowances[word] <= 0:
                self._listing_words.discard(word)
        return bool(words)


def _holding(part: bytes, text: bytes, pieces: list[bytes]) -> list[int]:
    return [index for index, piece in enumerate(pieces) if part in piece] if part in text else []
