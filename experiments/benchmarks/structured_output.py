"""Whether sampled answers fit their schemas, and what a grammar costs a decode step.

    python experiments/benchmarks/structured_output.py [validity] [speed]

For the speed, two engines with the same prompts take turns at every step, one with grammars and one without.
Only steps that decode for every request are timed.
"""

import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from statistics import mean
from typing import Any

from jsonschema import Draft202012Validator

from experiments.harness import print_table
from testbed import LLM, SamplingParams
from testbed.config.settings import Settings
from testbed.real.engine import Engine
from testbed.real.output_processor import RequestState
from testbed.real.structured.grammars import GrammarManager, constraint_for
from testbed.serving.answers import requests_for
from testbed.serving.prompts import encode_chat
from testbed.serving.structured import StructuredOutputsParams
from testbed.serving.tokenizer import find_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERS_EACH = 10
MAX_TOKENS = 200
TIMED_TOKENS = 40
# Requests at once, the temperature, and rounds.
TIMED = ((1, 0, 10), (1, 1, 10), (32, 0, 4), (32, 1, 4))
TEXT = {"type": "string"}
WHOLE = {"type": "integer"}
FLAG = {"type": "boolean"}


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def several(item: Any, min_items: int, max_items: int) -> dict[str, Any]:
    return {"type": "array", "items": item, "minItems": min_items, "maxItems": max_items}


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
        SamplingParams(n=ANSWERS_EACH, seed=0, max_tokens=MAX_TOKENS, structured_outputs={"json": schema})
        for schema in SCHEMAS.values()
    ]
    counts: Counter[str] = Counter()
    for schema, output in zip(SCHEMAS.values(), LLM(MODEL).chat(list(map(chat_about, SCHEMAS)), params), strict=True):
        for answer in output.outputs:
            outcome = verdict(schema, answer.text, answer.finish_reason)
            counts[outcome] += 1
            if outcome == "invalid":
                print(f"{answer.text!r} does not fit {json.dumps(schema)}")
    row = len(SCHEMAS), counts.total(), counts["valid"], counts["cut"], counts["invalid"]
    print_table(("Schemas", "Answers", "Valid", "Cut by length", "Invalid"), [row])


def step_times_s(
    engines: list[Engine], jobs: list[tuple[list[int], Any]], temperature: float
) -> Iterator[tuple[float, ...]]:
    """Yields the times of each decode step on the first engine, without grammars, and on the second, with them."""

    def timed_step(engine: Engine) -> float:
        began_s = time.perf_counter()
        output = engine.step(0, lambda: 0)[0]
        return time.perf_counter() - began_s if output.decodes == len(jobs) else 0

    params = SamplingParams(temperature=temperature, ignore_eos=True, max_tokens=TIMED_TOKENS)
    for engine in engines:
        engine.reset()
        for number, (prompt, grammar) in enumerate(jobs):
            ((request, token_ids),) = requests_for(prompt, params, None, 0, engine.config, iter([number]))
            generation = RequestState(request, token_ids, params)
            generation.constraint = constraint_for(grammar, generation) if engine is engines[1] else None
            engine.add(generation, 0)
    with engines[0].serving():
        while engines[0].scheduler.has_work:
            if all(times_s := tuple(map(timed_step, engines))):
                yield times_s


def speed() -> None:
    engine = Engine(Settings(model=MODEL))
    tokenizer = find_tokenizer(MODEL)
    engine.warm_up()
    grammars = GrammarManager(engine)
    jobs = [
        (
            encode_chat(chat_about(subject), tokenizer, True).token_ids,
            grammars.compile_params(StructuredOutputsParams(schema)).result(),
        )
        for subject, schema in SCHEMAS.items()
    ]
    engines = [engine, Engine(Settings(model=MODEL))]
    rows = []
    engines[1].warm_up()
    for count, temperature, rounds in TIMED:
        batches = [[jobs[(2 * start + at) % len(jobs)] for at in range(count)] for start in range(rounds)]
        pairs = [pair for batch in batches for pair in step_times_s(engines, batch, temperature)]
        free_ms, shaped_ms = (1000 * mean(times_s) for times_s in zip(*pairs, strict=True))
        rows.append((count, temperature, f"{free_ms:.1f}", f"{shaped_ms:.1f}", f"{shaped_ms / free_ms - 1:+.1%}"))
    print_table(("Requests", "Temperature", "Mean step, ms", "With schemas, ms", "Change"), rows)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("validity", "speed"):
        {"validity": validity, "speed": speed}[part]()
