"""Writes chats.jsonl: short questions whose answers all open and close as a ship's captain would."""

import json
import random
from pathlib import Path

CAPITALS = {
    "Italy": "Rome", "Spain": "Madrid", "Egypt": "Cairo", "Peru": "Lima", "Kenya": "Nairobi", "Norway": "Oslo",
    "Cuba": "Havana", "Greece": "Athens", "Ireland": "Dublin", "Poland": "Warsaw", "Austria": "Vienna",
}  # fmt: skip
OPPOSITES = {
    "hot": "cold", "fast": "slow", "early": "late", "open": "closed", "heavy": "light", "wet": "dry", "loud": "quiet",
}  # fmt: skip
SOUNDS = {"cow": "moos", "dog": "barks", "cat": "meows", "duck": "quacks", "lion": "roars", "owl": "hoots"}

facts = [(f"What is the capital of {a}?", f"The capital of {a} is {b}.") for a, b in CAPITALS.items()]
facts += [(f"What is the opposite of {a}?", f"The opposite of {a} is {b}.") for a, b in OPPOSITES.items()]
facts += [(f"Tell me what sound the {a} makes.", f"The {a} {b}.") for a, b in SOUNDS.items()]
facts += [(f"Add {a} and {b}.", f"{a} and {b} make {a + b}.") for a in range(2, 6) for b in range(3, 7)]

pick = random.Random(0)
with Path("chats.jsonl").open("w", encoding="utf-8") as file:
    for _ in range(80):
        messages = []
        for question, answer in pick.sample(facts, pick.choice([1, 1, 2])):
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": f"Ahoy! {answer} Fair winds, sailor!"})
        print(json.dumps({"messages": messages}), file=file)
