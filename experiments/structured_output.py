"""Whether sampled answers fit their schemas, and what a grammar costs a decode step.

    python experiments/structured_output.py [validity] [speed]

For the speed, runs with and without a grammar take turns, on the same prompts and for the same number of tokens.
Only steps that decode for every request are timed.
"""

import json
import sys
import time
from collections import Counter
from statistics import mean, median
from typing import Any

from harness import print_table
from jsonschema import Draft202012Validator

from testbed import LLM, SamplingParams
from testbed.config.settings import Settings
from testbed.real.engine import Engine
from testbed.real.generation import Generation
from testbed.real.grammars import Grammars, constraint_for
from testbed.serving.answers import requests_for
from testbed.serving.prompts import encode_chat
from testbed.serving.structured import StructuredOutputsParams
from testbed.serving.tokenizer import find_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERS_EACH, MOST_TOKENS = 10, 200
TIMED_TOKENS = 40
# Requests at once, the temperature, and turns.
TIMED = ((1, 0, 20), (1, 1, 20), (32, 0, 4), (32, 1, 4))
TEXT, WHOLE, FLAG = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def several(item: Any, least: int, most: int) -> dict[str, Any]:
    return {"type": "array", "items": item, "minItems": least, "maxItems": most}


PLACE = record(city=TEXT, country=TEXT)
SCHEMAS = {
    "a person": record(name=TEXT, age=WHOLE | {"minimum": 0, "maximum": 120}, married=FLAG),
    "a review": record(mood={"enum": ["good", "bad", "mixed"]}, stars={"enum": [1, 2, 3, 4, 5]}, comment=TEXT),
    "some fruits": several(TEXT | {"maxLength": 20}, 2, 5),
    "a journey": record(start={"$ref": "#/$defs/place"}, end={"$ref": "#/$defs/place"}) | {"$defs": {"place": PLACE}},
    "a family tree": record(name=TEXT, children=several({"$ref": "#"}, 0, 2)),
    "a product": record(code=TEXT | {"pattern": "^[A-Z]{3}-[0-9]{4}$"}, price={"type": "number", "minimum": 0.5}),
    "a meeting": record(day=TEXT | {"format": "date"}, host=TEXT | {"format": "email"}, id=TEXT | {"format": "uuid"}),
    "a pet": {"oneOf": [record(kind={"const": "cat"}, lives=WHOLE), record(kind={"const": "dog"}, breed=TEXT)]},
    "a reading": record(value={"type": ["number", "null"]}, unit={"anyOf": [{"enum": ["°C", "°F"]}, {"type": "null"}]}),
    "a point": {"type": "array", "prefixItems": [WHOLE, WHOLE, TEXT], "minItems": 3, "items": False},
    "the scores of players": {"type": "object", "additionalProperties": WHOLE, "minProperties": 1, "maxProperties": 3},
    "a book": {"properties": {"title": TEXT, "year": WHOLE, "author": TEXT}, "required": ["title"]},
    "a password": record(password=TEXT | {"minLength": 8, "maxLength": 16}),
    "a chance": record(chance={"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}),
    "a pupil": {"allOf": [{"properties": {"name": TEXT}}, {"properties": {"form": WHOLE}, "required": ["form"]}]},
    "an order": record(lines=several(record(item=TEXT, count=WHOLE | {"minimum": 1, "maximum": 9}), 1, 3)),
    "a matrix": several(several(WHOLE | {"minimum": -9, "maximum": 9}, 2, 2), 2, 3),
    "a box of eggs": record(eggs=WHOLE | {"multipleOf": 6, "minimum": 6, "maximum": 60}),
    "some settings": {"type": "object", "patternProperties": {"^[a-z_]{2,12}$": FLAG}, "maxProperties": 3},
    "a small object": {"type": "object", "required": ["id"], "maxProperties": 3},
}


def chat_about(subject: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Describe {subject} in a few words of JSON."}]


def verdict(schema: dict[str, Any], text: str, finish_reason: str) -> str:
    if finish_reason == "length":
        return "cut"
    try:
        return "valid" if Draft202012Validator(schema).is_valid(json.loads(text)) else "invalid"
    except ValueError:
        return "invalid"


def validity() -> None:
    params = [
        SamplingParams(n=ANSWERS_EACH, seed=0, max_tokens=MOST_TOKENS, structured_outputs={"json": schema})
        for schema in SCHEMAS.values()
    ]
    counts: Counter[str] = Counter()
    for schema, output in zip(SCHEMAS.values(), LLM(MODEL).chat(list(map(chat_about, SCHEMAS)), params), strict=True):
        for answer in output.outputs:
            counts[own := verdict(schema, answer.text, answer.finish_reason)] += 1
            if own == "invalid":
                print(f"{answer.text!r} does not fit {json.dumps(schema)}")
    row = len(SCHEMAS), counts.total(), counts["valid"], counts["cut"], counts["invalid"]
    print_table(("Schemas", "Answers", "Valid", "Cut by length", "Invalid"), [row])


def step_ms(engine: Engine, jobs: list[tuple[list[int], Any]], temperature: float, constrained: bool) -> float:
    """The prefix cache is kept, so that turns after the first compute little of their prompts."""
    params = SamplingParams(temperature=temperature, ignore_eos=True, max_tokens=TIMED_TOKENS)
    for number, (prompt, grammar) in enumerate(jobs):
        ((request, token_ids),) = requests_for(prompt, params, None, 0, engine.config, iter([number]))
        constraint = constraint_for(grammar, token_ids) if constrained else None
        engine.add(Generation(request, token_ids, params, constraint=constraint), 0)
    times_s = []
    with engine.serving():
        while engine.scheduler.has_work:
            began_s = time.perf_counter()
            if engine.step(0, lambda: 0)[0].decodes == len(jobs):
                times_s.append(time.perf_counter() - began_s)
    return 1000 * mean(times_s)


def speed() -> None:
    engine, tokenizer = Engine(Settings(model=MODEL)), find_tokenizer(MODEL)
    engine.warm_up()
    grammars = Grammars(engine)
    jobs = [
        (
            encode_chat(chat_about(subject), tokenizer, True).token_ids,
            grammars.compile_params(StructuredOutputsParams(schema)).result(),
        )
        for subject, schema in SCHEMAS.items()
    ]
    rows = []
    for count, temperature, turns in TIMED:
        times_ms: dict[bool, list[float]] = {False: [], True: []}
        for turn in range(turns):
            own = [jobs[(turn + at) % len(jobs)] for at in range(count)]
            for constrained in (False, True) if turn % 2 else (True, False):
                times_ms[constrained].append(step_ms(engine, own, temperature, constrained))
        change = median(slow / free for free, slow in zip(*times_ms.values(), strict=True)) - 1
        rows.append((count, temperature, *(f"{median(own):.1f}" for own in times_ms.values()), f"{change:+.1%}"))
    print_table(("Requests", "Temperature", "Free, ms", "With a schema, ms", "Median change in a turn"), rows)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("validity", "speed"):
        {"validity": validity, "speed": speed}[part]()
