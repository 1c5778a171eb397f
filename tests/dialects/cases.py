"""Expands a .cases file into the expressions and queries of a differential run."""

import itertools
import math
import random
import re
from dataclasses import dataclass
from pathlib import Path

SAMPLE_SIZE = 12
SLOT = re.compile(r"\$([a-z]+)\b|<<(.*?)>>(?!>)")

ROWS = [
    "1, 'a', 7, 2.50, 2.5e0, 'a,b', DATE '2024-01-31'",
    "2, 'a', -7, -2.55, -1.75e0, 'b', DATE '2023-01-01'",
    "3, 'b', NULL, 0.05, NULL, NULL, NULL",
    "4, 'b', 0, NULL, 0.5e0, 'é,b,c', DATE '2024-02-29'",
    "5, NULL, 7, 99.99, 1e3, 'z', DATE '2024-01-02'",
    "6, 'a', 2, 10.00, 2.5e0, 'b', DATE '1999-09-09'",
]
TABLE = f"t (k, g, n, p, d, s, day) AS ({' UNION ALL '.join(f'SELECT {row}' for row in ROWS)})"


@dataclass
class Template:
    text: str
    # Each sample has a text for every slot.
    samples: list[tuple[str, ...]]
    is_pooled: list[bool]

    @property
    def is_query(self):
        return self.text.startswith("SELECT")

    def filled(self, sample):
        texts = iter(sample)
        return SLOT.sub(lambda _: next(texts), self.text)

    def over_columns(self, samples):
        """Queries that read the pools' values from columns, where `filled` has constants."""
        groups = {}
        for sample in samples if any(self.is_pooled) and not self.is_query else []:
            slots = list(enumerate(zip(sample, self.is_pooled, strict=True)))
            named = tuple(f"c{index}" if is_pooled else text for index, (text, is_pooled) in slots)
            groups.setdefault(named, []).append(", ".join(text for _, (text, is_pooled) in slots if is_pooled))
        names = ", ".join(f"c{index}" for index, is_pooled in enumerate(self.is_pooled) if is_pooled)
        for named, rows in sorted(groups.items(), key=lambda group: -len(group[1]))[:2]:
            values = ", ".join(f"({number}, {row})" for number, row in enumerate(rows))
            yield f"SELECT i, {self.filled(named)} FROM (VALUES {values}) v (i, {names})"


def templates(name):
    pools = {}
    for line in Path(__file__).with_name(f"{name}.cases").read_text().splitlines():
        if pool := re.fullmatch(r"\$([a-z]+) = (.* ;; .*)", line):
            pools[pool[1]] = pool[2].split(" ;; ")
        elif line and not line.startswith("#"):
            slots = list(SLOT.finditer(line))
            choices = [pools[slot[1]] if slot[1] else slot[2].split("|") for slot in slots]
            yield Template(line, sample(choices, random.Random(line)), [bool(slot[1]) for slot in slots])


def sample(choices, chance):
    """Every choice of every slot is in it."""
    if math.prod(map(len, choices)) <= SAMPLE_SIZE + 4:
        return list(itertools.product(*choices))
    size = max(SAMPLE_SIZE, *map(len, choices))
    columns = [chance.sample(list(itertools.islice(itertools.cycle(texts), size)), size) for texts in choices]
    return list(dict.fromkeys(zip(*columns, strict=True)))
