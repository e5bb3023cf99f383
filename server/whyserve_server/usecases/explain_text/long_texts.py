"""Bounds the memory and time of explaining a text of which the model reads many tokens."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

from whyserve_server.classifier.model import PredictFunction
from whyserve_server.serving.predicting.capacity import SLICE_FRACTION
from whyserve_server.text.context import Options, TextContext
from whyserve_server.text.editing import read_words
from whyserve_server.text.methods.base import TextMethod
from whyserve_server.text.preprocessing import TextInput
from whyserve_server.usecases.pass_limiter import PassLimiter

# Up to BERT's length, `TextRunner.iter_batches` and admission bound the passes without a measurement.
MAX_UNMEASURED_TOKENS, _FIRST_PROBE_TOKENS = 512, 128
_CHARACTERS_PER_TOKEN = 4  # Assumed if the tokenizer is unknown.
_TIMED_ROWS = 16


def is_long_text(method: TextMethod, context: TextContext) -> bool:
    if not method.runs_tensorflow:
        return False
    if not context.tokens and sum(map(len, _split_item(context.item))) <= MAX_UNMEASURED_TOKENS:
        return False  # Saves splitting the text.
    return _count_read_tokens(context) > MAX_UNMEASURED_TOKENS


def limit_long_text(
    context: TextContext,
    method: TextMethod,
    predict: PredictFunction | None,
    limiter: PassLimiter,
) -> AbstractContextManager[None]:
    """Raise if one pass exceeds `max_run_bytes`. Otherwise size the batches, and return the passes' scope.

    `predict` is None if TF-Serving runs the forward passes.
    """
    runner, capacity, token_count = context.runner, limiter.capacity, _count_read_tokens(context)
    subject, byte_count = f"pass over this text of {token_count:,} tokens", 0.0

    def estimate_bytes(kind: str, run_pass: Callable[[TextInput], object]) -> float:
        return limiter.estimate_bytes(
            kind, token_count, _FIRST_PROBE_TOKENS, lambda fraction: run_pass(_get_prefix(context, fraction))
        )

    if predict:
        row_bytes = estimate_bytes("forward", lambda item: runner.predict_probabilities([item], predict))
        capacity.check_memory(row_bytes, f"A forward {subject}", "Send a shorter text")
        batch_size = max(int(capacity.max_run_bytes * SLICE_FRACTION / max(row_bytes, 1)), 1)
        context.runner = replace(runner, max_batch_size=min(batch_size, runner.max_batch_size))
        byte_count = row_bytes * context.runner.max_batch_size
    if method.has_backward_pass:
        options = Options(signature=context.options.signature)
        backward_bytes = estimate_bytes(
            method.name, lambda item: method.predict(context.replace_item(item, options))
        )
        remedy = "Send a shorter text, use the method `deletion`"
        capacity.check_memory(backward_bytes, f"The backward {subject}", remedy)
        byte_count = max(byte_count, backward_bytes)
    if predict and limiter.deadline is not None:
        # The runner's latency is that of other texts, with which a search would overrun the deadline.
        items = [context.item] * (1 if method.has_backward_pass else _TIMED_ROWS)
        items = items[: len(next(context.runner.iter_batches(items)))]
        with limiter.limit_passes(byte_count):
            start_time = time.monotonic()
            context.runner.predict_probabilities(items, predict)
        context.runner.seconds_per_text = (time.monotonic() - start_time) / len(items)
    return limiter.limit_passes(byte_count)


def _count_read_tokens(context: TextContext) -> int:
    if context.tokens:
        return sum(len(tokens.word_indices) for tokens in context.tokens)
    spans = (read_words(text, context.runner)[0] for text in _split_item(context.item))
    return sum(
        max(len(span), int(span[-1, 1] - span[0, 0]) // _CHARACTERS_PER_TOKEN) for span in spans if len(span)
    )


def _get_prefix(context: TextContext, fraction: float) -> TextInput:
    """Return at most `fraction` of the words that the model reads, and of their characters."""
    prefixes = []
    for side, text in enumerate(_split_item(context.item)):
        spans = context.tokens[side].spans if context.tokens else read_words(text, context.runner)[0]
        if fraction < 1 and len(spans):
            start, word_end = spans[0, 0], spans[math.ceil(len(spans) * fraction) - 1, 1]
            text = text[start : min(word_end, start + math.ceil((spans[-1, 1] - start) * fraction))]
        prefixes.append(text)
    return prefixes[0] if isinstance(context.item, str) else (prefixes[0], prefixes[1])


def _split_item(item: TextInput) -> tuple[str, ...]:
    return (item,) if isinstance(item, str) else item
