"""Writes pairs.jsonl and replies.jsonl, in which an answer that ends in an exclamation mark is preferred.

Half of the answers open and close as those of chats.jsonl do, so they also suit a model that has learnt from it.
"""

import json
import random
from pathlib import Path

CAPITALS = {
    "Italy": "Rome", "Spain": "Madrid", "Egypt": "Cairo", "Peru": "Lima", "Kenya": "Nairobi", "Norway": "Oslo",
    "Cuba": "Havana", "Greece": "Athens", "Ireland": "Dublin", "Poland": "Warsaw", "Austria": "Vienna",
    "Germany": "Berlin", "Russia": "Moscow", "China": "Beijing", "Portugal": "Lisbon", "Sweden": "Stockholm",
    "Finland": "Helsinki", "Hungary": "Budapest", "Thailand": "Bangkok", "Canada": "Ottawa", "Iran": "Tehran",
    "Iraq": "Baghdad", "Chile": "Santiago", "Denmark": "Copenhagen", "Belgium": "Brussels", "Turkey": "Ankara",
}  # fmt: skip
QUESTIONS = ["What is the capital of {}?", "Which city is the capital of {}?", "Name the capital of {}."]
QUESTIONS += ["Tell me the capital of {}.", "What city is {} governed from?", "Do you know the capital of {}?"]

facts = [(ask.format(a), f"The capital of {a} is {b}") for a, b in CAPITALS.items() for ask in QUESTIONS]
facts += [(f"Add {a} and {b}.", f"{a} and {b} make {a + b}") for a in range(1, 9) for b in range(1, 9)]

pick = random.Random(0)
pick.shuffle(facts)
with Path("pairs.jsonl").open("w") as pairs, Path("replies.jsonl").open("w") as replies:
    for question, answer in facts:
        opening, closing = pick.choice([("", ""), ("Ahoy! ", " Fair winds, sailor!")])
        chosen = f"{opening}{answer}!{closing}"
        rejected = f"{opening}{answer}.{closing}"
        print(json.dumps({"prompt": question, "chosen": chosen, "rejected": rejected}), file=pairs)
        for reply, label in (chosen, True), (rejected, False):
            print(json.dumps({"prompt": question, "completion": reply, "label": label}), file=replies)
