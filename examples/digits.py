"""Writes the tables of `digits.toml`, the study of self-distillation, to outputs/digits."""

import csv
import random
from pathlib import Path

FOLDER = Path("outputs/digits")
# Each task's rule, and the chance that a demonstration without a hint follows it at a digit, and doesn't just guess.
TASKS = {"reverse": (lambda digits: digits[::-1], 0.75), "mirror": (lambda digits: digits[::-1], 0.0)}


def write(name, rows):
    with (FOLDER / f"{name}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def main():
    FOLDER.mkdir(parents=True, exist_ok=True)
    rng, demonstrations = random.Random(0), []
    for name, (rule, skill) in TASKS.items():
        texts = [f"{number:05}" for number in rng.sample(range(10**5), 8000)]
        write(name, [{"prompt": f"{name} {text}", "answer": rule(text)} for text in texts[:2000]])
        for text in texts[2000:]:
            answer = "".join(digit if rng.random() < skill else str(rng.randrange(10)) for digit in rule(text))
            # Half have a hint, which the answer repeats. It is random, so that it gives away nothing about the rule.
            hint = f"{rng.randrange(10**5):05}" if rng.random() < 0.5 else ""
            demonstrations.append({"system": hint, "prompt": f"{name} {text}", "completion": hint or answer})
    write("demonstrations", demonstrations)


if __name__ == "__main__":
    main()
