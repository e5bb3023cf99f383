"""What the scenarios share: their result, and callers that verify every response."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import whyserve
from tests.support import tiny_model


@dataclass(frozen=True)
class Check:
    """An invariant and whether it held; or, with no `passed`, a machine-dependent measurement."""

    subject: str
    measured: str
    passed: bool = True


@dataclass(frozen=True)
class Record:
    """`outcome` is "correct", "wrong" or the name of a status code."""

    caller: int
    start_time: float
    end_time: float
    outcome: str
    version: int = -1


def generate_text(generator: random.Random) -> str:
    return " ".join(generator.choices([*tiny_model.TOKENS[2:], "unheard"], k=generator.randint(2, 12)))


def is_correct(text: str, response: object, seed: int) -> bool:
    """The prediction is that of an independent forward pass, and the explanation is of this very text."""
    words = [word.text for word in response.words]  # type: ignore[attr-defined]
    return tiny_model.is_prediction_of(seed, text, response) and words == text.split()


@contextmanager
def run_steady_callers(
    address: str, count: int, *, deadline: float, pause: float = 0.002, get_seed: Callable[[int], int] = int
) -> Iterator[list[Record]]:
    """Callers of the model `tiny`, each with its own connection. The list grows while they run."""
    records: list[Record] = []
    stop = threading.Event()

    def call_repeatedly(caller: int) -> None:
        generator = random.Random(caller)
        with whyserve.Client(address, timeout=deadline) as client:
            while not stop.wait(pause):
                text, start_time, version = generate_text(generator), time.monotonic(), -1
                try:
                    response = client.explain_text("tiny", text)
                    version = response.model.version
                    outcome = "correct" if is_correct(text, response, get_seed(version)) else "wrong"
                except whyserve.WhyserveError as error:
                    outcome = error.code.name
                records.append(Record(caller, start_time, time.monotonic(), outcome, version))

    threads = [threading.Thread(target=call_repeatedly, args=[caller]) for caller in range(count)]
    for thread in threads:
        thread.start()
    try:
        yield records
    finally:
        stop.set()
        for thread in threads:
            thread.join()
