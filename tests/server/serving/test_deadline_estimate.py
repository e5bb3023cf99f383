"""A sliced request is rejected only if its CPU time proves that it cannot meet its deadline."""

from types import SimpleNamespace

import numpy as np
import pytest

from whyserve_server.errors import InvalidInput
from whyserve_server.serving.predicting import capacity

CORE_COUNT, TIMEOUT_SECONDS = 2, 30


@pytest.fixture
def run_slices(monkeypatch):
    """Return a function that runs slices of (wall seconds, CPU seconds) on a simulated clock."""
    clock = SimpleNamespace(wall=0.0, cpu=0.0)
    fake_time = SimpleNamespace(monotonic=lambda: clock.wall, process_time=lambda: clock.cpu)
    monkeypatch.setattr(capacity, "time", fake_time)
    monkeypatch.setattr(capacity, "os", SimpleNamespace(process_cpu_count=lambda: CORE_COUNT))

    def run(slice_count, get_cost, count_running_calls=lambda: 1, is_explain=False):
        worker, indices = capacity.WorkerCapacity(1), []
        worker.count_running_calls, run.indices = count_running_calls, indices
        caller = SimpleNamespace(deadline=clock.wall + TIMEOUT_SECONDS, reserves_explanation_time=is_explain)
        for index in worker.schedule_slices(slice_count, slice_count, caller):
            wall_seconds, cpu_seconds = get_cost(index, len(indices))
            clock.wall, clock.cpu = clock.wall + wall_seconds, clock.cpu + cpu_seconds
            indices.append(index)
        assert sorted(indices) == list(range(slice_count))

    return run


def test_request_far_beyond_its_deadline_is_rejected_after_a_few_slices(run_slices):
    with pytest.raises(InvalidInput, match=r"about 250 s.*30\.0 s\. Send at most 120 rows") as error:
        run_slices(1000, lambda *_: (0.25, 0.5))
    assert error.value.reason == "DEADLINE_TOO_SHORT"
    assert len(run_slices.indices) == 5


def test_explain_request_needs_time_for_its_explanations(run_slices):
    run_slices(100, lambda *_: (0.28, 0.56))
    with pytest.raises(InvalidInput, match="about 28 s, and explaining them"):
        run_slices(100, lambda *_: (0.28, 0.56), is_explain=True)


def test_load_from_other_processes_rejects_nothing(run_slices):
    run_slices(1000, lambda _, done_count: (0.5 if done_count < 20 else 0.01, 0.02))


def test_load_from_other_calls_rejects_nothing(run_slices):
    def count_running_calls():
        return 20 if len(run_slices.indices) < 20 else 1

    run_slices(
        1000, lambda *_: (0.01 * count_running_calls(), 0.02 * count_running_calls()), count_running_calls
    )


def test_slow_first_run_rejects_nothing(run_slices):
    run_slices(1000, lambda _, done_count: (0.02, 0.04) if done_count else (5, 10))


@pytest.mark.parametrize("sigma", [0.2, 0.8, 1.5])
def test_uneven_slices_that_just_fit_are_not_rejected(run_slices, sigma):
    random = np.random.default_rng(0)
    for slice_count in random.integers(10, 400, 20).tolist():
        seconds = -np.sort(
            -random.lognormal(0, sigma, slice_count)
        )  # The largest first, as `run_slices` has.
        seconds = (seconds * 0.99 * TIMEOUT_SECONDS / seconds.sum()).tolist()
        run_slices(slice_count, lambda index, _, costs=seconds: (costs[index], CORE_COUNT * costs[index]))
