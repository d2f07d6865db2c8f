"""Writes pairs.jsonl: each minute of the day as people say it, and as a 24-hour clock shows it."""

import json
import random
from pathlib import Path

UNITS = ["", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TEENS = ["ten", "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"]
NUMBERS = UNITS + TEENS + [f"twenty {unit}".strip() for unit in UNITS]
PARTS = ["at night", "in the morning", "in the afternoon", "in the evening"]


def spoken(hour: int, minute: int) -> str:
    named, part = NUMBERS[(hour + (minute > 30) - 1) % 12 + 1], PARTS[hour // 6]
    if minute in (0, 30):
        return f"half past {named} {part}" if minute else f"{named} o'clock {part}"
    return f"{NUMBERS[min(minute, 60 - minute)]} {'past' if minute < 30 else 'to'} {named} {part}"


times = [(hour, minute) for hour in range(24) for minute in range(60)]
random.Random(0).shuffle(times)
with Path("pairs.jsonl").open("w", encoding="utf-8") as file:
    for hour, minute in times:
        print(json.dumps({"query": spoken(hour, minute), "passage": f"{hour:02}:{minute:02}"}), file=file)
