"""The blocking and the asyncio client. Their methods are defined in `whyserve.calls`."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Concatenate, Protocol, Self, cast

import grpc

from whyserve.calls.audit import AuditCalls
from whyserve.calls.base import BaseClient, Headers, OnResponse
from whyserve.calls.drift import DriftCalls
from whyserve.calls.image import ImageCalls
from whyserve.calls.jobs import JobCalls
from whyserve.calls.prune import PruneCalls
from whyserve.calls.records import RecordCalls
from whyserve.calls.repair import RepairCalls
from whyserve.calls.text import TextCalls


class _Method[**P, R](Protocol):
    """A function in a class body. Not every type checker binds `self` for a plain `Callable`."""

    def __get__(self, client: Client, owner: type, /) -> Callable[P, R]: ...


def _make_blocking[**P, R](
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]],
) -> _Method[P, R]:
    """`Client`'s I/O never suspends, so one `send` runs a coroutine to its end, with no event loop."""

    @functools.wraps(method)
    def run_method(client: Client, /, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            method(client, *args, **kwargs).send(None)
        except StopIteration as completion:
            return completion.value
        raise AssertionError(f"{method.__name__} may await only `_call_rpc` and `_run_blocking`.")

    return cast("_Method[P, R]", run_method)


class Client(BaseClient):
    """A blocking client of a whyserve server. It is thread-safe."""

    _grpc_api = grpc

    list_models = _make_blocking(TextCalls.list_models)
    explain_text = _make_blocking(TextCalls.explain_text)
    explain_texts = _make_blocking(TextCalls.explain_texts)
    explain_image = _make_blocking(ImageCalls.explain_image)
    audit = _make_blocking(AuditCalls.audit)
    compare_versions = _make_blocking(AuditCalls.compare_versions)
    compare_data = _make_blocking(DriftCalls.compare_data)
    prune_model = _make_blocking(PruneCalls.prune_model)
    repair = _make_blocking(RepairCalls.repair)
    find_records = _make_blocking(RecordCalls.find_records)
    sample_records = _make_blocking(RecordCalls.sample_records)
    export_records = _make_blocking(RecordCalls.export_records)
    label_records = _make_blocking(RecordCalls.label_records)
    delete_records = _make_blocking(RecordCalls.delete_records)
    create_traffic_dataset = _make_blocking(RecordCalls.create_traffic_dataset)
    upload_dataset = _make_blocking(JobCalls.upload_dataset)
    list_datasets = _make_blocking(JobCalls.list_datasets)
    delete_dataset = _make_blocking(JobCalls.delete_dataset)
    list_jobs = _make_blocking(JobCalls.list_jobs)
    cancel_job = _make_blocking(JobCalls.cancel_job)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def _send_request(
        self,
        method: Any,
        request: Any,
        timeout: float | None,
        on_response: OnResponse | None,
        metadata: Headers,
    ) -> Any:
        call, response = method(request, timeout=timeout, metadata=metadata), None
        if on_response is None:
            return call
        try:
            for response in call:
                on_response(response)
        finally:
            call.cancel()
        return response

    async def _run_blocking[R](self, function: Callable[..., R], *arguments: Any) -> R:
        return function(*arguments)


class AsyncClient(
    TextCalls, ImageCalls, AuditCalls, DriftCalls, JobCalls, PruneCalls, RecordCalls, RepairCalls
):
    """`Client` for asyncio, with the same methods as coroutines. Create it inside its event loop."""

    _grpc_api = grpc.aio

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _send_request(
        self,
        method: Any,
        request: Any,
        timeout: float | None,
        on_response: OnResponse | None,
        metadata: Headers,
    ) -> Any:
        if isinstance(request, Iterator):
            request = _iter_in_thread(request)
        call, response = method(request, timeout=timeout, metadata=metadata), None
        if on_response is None:
            return await call
        try:
            async for response in call:
                on_response(response)
        finally:
            call.cancel()
        return response

    async def _run_blocking[R](self, function: Callable[..., R], *arguments: Any) -> R:
        return await asyncio.to_thread(function, *arguments)


async def _iter_in_thread(messages: Iterator[Any]) -> AsyncIterator[Any]:
    while (message := await asyncio.to_thread(next, messages, None)) is not None:
        yield message
