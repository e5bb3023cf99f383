"""Requests that arrive while the model is busy are batched, and each gets its unbatched result."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.servers import wait_until
from whyserve_server.classifier.config import TextConfig
from whyserve_server.errors import UnusableModel
from whyserve_server.text.batching import DynamicBatcher
from whyserve_server.text.preprocessing import TextPreprocessor


class BlockedBatcher:
    """Blocks the pass of a first text until the other requests are queued."""

    def __init__(self):
        self.batcher = DynamicBatcher(TextPreprocessor(None, {"text": "text"}, TextConfig()))
        self.passes, self._release = [], threading.Event()

    def compute_lengths(self, inputs):
        self.passes.append(texts := inputs["text"].tolist())
        if texts == [b"first"]:
            assert self._release.wait(60)
        if b"bad" in texts:
            raise UnusableModel("MODEL_FAILED", "It fails on that text.")
        return [np.array([len(text) for text in texts])]

    def compute_negated_lengths(self, inputs):
        return [-self.compute_lengths(inputs)[0]]

    def send_texts(self, run, *texts):
        return self.batcher.run_pass(run, {"text": np.array(texts, object)})[0].tolist()

    def send_while_blocked(self, *requests):
        with ThreadPoolExecutor(len(requests) + 1) as threads:
            threads.submit(self.send_texts, self.compute_lengths, b"first")
            wait_until(lambda: self.passes, interval=0.001)
            futures = []
            for request in requests:
                futures.append(threads.submit(self.send_texts, *request))
                wait_until(
                    lambda: len(self.batcher._waiting) + sum(f.done() for f in futures) == len(futures)
                )
            self._release.set()
        return futures


def test_waiting_requests_with_one_function_are_batched():
    blocked = BlockedBatcher()
    futures = blocked.send_while_blocked(
        (blocked.compute_lengths, b"a", b"abc"),
        (blocked.compute_negated_lengths, b"no"),
        (blocked.compute_lengths, b"four"),
    )
    assert [future.result() for future in futures] == [[1, 3], [-2], [4]]
    assert blocked.passes == [[b"first"], [b"a", b"abc", b"four"], [b"no"]]


def test_only_the_caller_whose_text_fails_gets_the_error():
    blocked = BlockedBatcher()
    good, bad, other = blocked.send_while_blocked(
        *((blocked.compute_lengths, text) for text in (b"good", b"bad", b"other"))
    )
    assert (good.result(), other.result()) == ([4], [5])
    with pytest.raises(UnusableModel):
        bad.result()
    assert blocked.send_texts(blocked.compute_lengths, b"on") == [2]


def test_a_long_text_bypasses_the_queue():
    blocked = BlockedBatcher()
    short, long = blocked.send_while_blocked(
        (blocked.compute_lengths, b"a"), (blocked.compute_lengths, b"a" * 999)
    )
    assert (short.result(), long.result()) == ([1], [999])
    assert [len(texts[0]) for texts in blocked.passes] == [5, 999, 1]
