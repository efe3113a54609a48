"""What the parts find for the opening of the report. It is kept in files, so that it outlives a part that hangs."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Machine(NamedTuple):
    device: str
    # Its name in the simulator's catalog, if it has one.
    gpu: str | None
    versions: str


class Ratios(NamedTuple):
    """An aim's ratio in each case that was measured."""

    measured: list[float]
    # If they leave out a cost that the other side had: an estimate of them with it, and what that cost is.
    estimated: list[float]
    left_out: str


class Findings:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add_machine(self, machine: Machine) -> None:
        self._add("machine", "", machine)

    def add_ratios(
        self, aim: str, measured: Iterable[float], estimated: Iterable[float] = (), left_out: str = ""
    ) -> None:
        """Records the ratios of a key of `AIMS`."""
        self._add("ratios", aim, Ratios(list(measured), list(estimated), left_out))

    def add_choices(self, engine: str, lines: list[str]) -> None:
        self._add("choices", engine, lines)

    def machine(self) -> Machine | None:
        fields = self._read("machine").get("")
        return Machine(*fields) if fields else None

    def ratios(self) -> dict[str, Ratios]:
        return {aim: Ratios(*fields) for aim, fields in self._read("ratios").items()}

    def choices(self) -> dict[str, list[str]]:
        return self._read("choices")

    def _add(self, kind: str, key: str, value: object) -> None:
        with (self._folder / f"{kind}.jsonl").open("a") as file:
            file.write(json.dumps([key, value]) + "\n")

    def _read(self, kind: str) -> dict[str, list]:
        path = self._folder / f"{kind}.jsonl"
        if not path.exists():
            return {}
        return dict(map(json.loads, path.read_text().splitlines()))
