"""The simulated device itself: it must find each kind of fault, and none in a correct program."""

import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist

import simulated
from four import Four, at_place


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape or (4, 4), dtype=dtype, device="sim")


def side_stream():
    """A stream that comes after all the work so far."""
    stream = torch.sim.Stream()
    stream.wait_stream(torch.sim.current_stream())
    return stream


def read_after_write(is_correct):
    x, side = ones(), torch.sim.Stream()
    if is_correct:
        side.wait_stream(torch.sim.current_stream())
    with torch.sim.stream(side):
        return x, x.sum()


def write_after_read(is_correct):
    x = ones()
    with torch.sim.stream(side := side_stream()):
        x.sum()
    if is_correct:
        side.synchronize()
    return x.zero_()


def overlapping_views(is_correct):
    x = ones()
    with torch.sim.stream(side_stream()):
        x[:, :2].zero_()
    return x[:, 2 if is_correct else 1 :].zero_()


def two_readers(is_correct):
    x = ones()
    with torch.sim.stream(side_stream()):
        x.sum()
    return x, x.neg() if is_correct else x.neg_()


def an_event_covers_only_earlier_work(is_correct):
    x = ones()
    with torch.sim.stream(side := side_stream()):
        early = side.record_event()
        x.zero_()
    (side.record_event() if is_correct else early).wait()
    return x.add_(1)


def order_passes_through_a_third_stream(is_correct):
    x, first, second = ones(), side_stream(), side_stream()
    with torch.sim.stream(first):
        x.zero_()
    if is_correct:
        second.wait_stream(first)
    torch.sim.current_stream().wait_stream(second)
    return x.add_(1)


def new_memory_may_still_be_in_use(is_correct):
    side = torch.sim.Stream()
    ones()
    x = torch.empty(4, 4, device="sim")
    if is_correct:
        side.wait_stream(torch.sim.current_stream())
    with torch.sim.stream(side):
        return x.zero_()


def pinned_memory_is_read_late(is_correct):
    on_host = simulated.pinned(torch.ones(4))
    on_host[1:].to("sim", non_blocking=True)
    if is_correct:
        torch.sim.synchronize()
    on_host.zero_()


def a_network_card_knows_no_stream(is_correct):
    x = ones()
    if is_correct:
        torch.sim.synchronize()
    simulated.written_from_outside(x)


def freed_without_record_stream(is_correct):
    x = ones()
    with torch.sim.stream(side := side_stream()):
        x.sum()
    if is_correct:
        x.record_stream(side)


def freed_before_the_wait(is_correct):
    x = ones()
    with torch.sim.stream(side := side_stream()):
        x.sum()
    if not is_correct:
        del x
    torch.sim.current_stream().wait_stream(side)


def freed_under_a_graph(is_correct):
    x, graph = ones(), torch.sim.CUDAGraph()
    with torch.sim.graph(graph):
        x.sum()
    if not is_correct:
        del x
    graph.replay()


def faults_of(_, program, is_correct):
    kept = program(is_correct)
    torch.sim.synchronize()
    del kept
    return {fault.partition(":")[0] for fault in simulated.take_faults()}


@pytest.mark.parametrize(
    ("program", "fault"),
    [
        (read_after_write, "race"),
        (write_after_read, "race"),
        (overlapping_views, "race"),
        (two_readers, "race"),
        (an_event_covers_only_earlier_work, "race"),
        (order_passes_through_a_third_stream, "race"),
        (new_memory_may_still_be_in_use, "race"),
        (pinned_memory_is_read_late, "race"),
        (a_network_card_knows_no_stream, "race"),
        (freed_without_record_stream, "early free"),
        (freed_before_the_wait, "early free"),
        (freed_under_a_graph, "early free"),
    ],
)
def test_a_fault_is_found_and_its_remedy_accepted(lone_sim_workers, program, fault):
    assert lone_sim_workers.run(faults_of, program, False) == [{fault}]
    assert lone_sim_workers.run(faults_of, program, True) == [set()]


def the_fused_copy_changes_nans():
    bits = torch.tensor([0x7FC1, -1, 0x3F80, 0x7F80], dtype=torch.int16)
    source, target = bits.to("sim").view(torch.bfloat16), ones(4, dtype=torch.bfloat16)
    torch._foreach_copy_([target], [source])
    assert target.view(torch.int16).tolist() == [0x7FFF, 0x7FFF, 0x3F80, 0x7F80]
    torch._foreach_copy_([target.view(torch.int16)], [source.view(torch.int16)])
    assert target.view(torch.int16).tolist() == bits.tolist()
    with simulated.counting() as counts:  # one strided piece unfuses the list
        torch._foreach_copy_([target.zero_()[:2], target[2:]], [source[:2], source[::2]])
    assert target.view(torch.int16).tolist() == [0x7FC1, -1, 0x7FC1, 0x3F80]
    assert counts.launches == 3


def a_fused_launch_has_limits():
    with simulated.without_data():
        for sizes, due in [([1] * 64, 1), ([1] * 65, 2), ([320 * 2**16], 1), ([320 * 2**16, 1], 2)]:
            tensors = [torch.empty(size, device="sim") for size in sizes]
            with simulated.counting() as counts:
                torch._foreach_copy_(tensors, tensors)
            assert counts.launches == due


def division_by_a_number_multiplies():
    values, three = np.arange(100, dtype="float32"), np.float32(3)
    x, product, quotient = torch.tensor(values).to("sim"), values * (1 / three), values / three
    assert product.tolist() != quotient.tolist()
    assert (x / 3).tolist() == x.clone().div_(torch.tensor(3.0)).tolist() == product.tolist()
    assert (x / torch.tensor(3.0).to("sim")).tolist() == quotient.tolist()


def syncs_and_bytes_are_counted():
    with simulated.counting() as counts:
        x = torch.ones(8).to("sim")
        y = x.view(2, 4).t() + 1
        assert y[0, 0].item() == 2
        assert y[:2].cpu().tolist() == [[2, 2], [2, 2]]
        x.copy_(torch.ones(8), non_blocking=True)
    assert (counts.host_syncs, counts.uploaded_bytes, counts.downloaded_bytes) == (3, 64, 16)


def a_download_ends_when_the_host_waits():
    on_host = torch.ones(4).copy_(ones(4), non_blocking=True)
    assert on_host.tolist() != [1] * 4
    torch.sim.current_stream().synchronize()
    assert on_host.tolist() == [1] * 4


def each_thread_has_its_device_and_stream():
    def current():
        seen.append((torch.empty(1, device="sim").device.index, torch.sim.current_stream()))

    seen = []
    with torch.sim.stream(side := torch.sim.Stream(2)):
        current()
        (thread := threading.Thread(target=current)).start()
        thread.join()
        elsewhere = ones()
    assert seen == [(2, side), (0, torch.sim.default_stream(0))]
    for other in (elsewhere, torch.ones(4, 4)):
        with pytest.raises(RuntimeError, match="same device"):
            ones() + other


def a_graph_runs_only_when_replayed():
    x, graph = ones(2), torch.sim.CUDAGraph()
    with torch.sim.graph(graph):
        assert torch.sim.is_current_stream_capturing()
        with torch.sim.stream(side := side_stream()):
            x.add_(1)
        torch.sim.current_stream().wait_stream(side)
        total = x.sum()
    assert x.tolist() == [1, 1]
    for due in (4, 6):
        graph.replay()
        assert total.item() == due


def a_capture_refuses_what_cuda_does():
    def fork():
        with torch.sim.stream(side_stream()):
            ones()

    x, earlier = ones(1), torch.sim.current_stream().record_event()
    for mistake, message in [
        (x.item, "host sync is not permitted"),
        (lambda: x.copy_(torch.ones(1), non_blocking=True), "host and device is not permitted"),
        (earlier.wait, "uncaptured work"),
        (fork, "unjoined"),
    ]:
        with pytest.raises(RuntimeError, match=message), torch.sim.graph(torch.sim.CUDAGraph()):
            mistake()


def one_rank_stands_for_a_large_job():
    with simulated.as_one_rank(700, 1024), simulated.counting() as counts:
        dist.all_reduce(ones(2**30))
        assert dist.get_rank() == 700
    assert (counts.launches, counts.backend_calls) == (1, {"all_reduce": 1})


def without_faults(_, program):
    with simulated.checked():
        program()


@pytest.mark.parametrize(
    "program",
    [
        the_fused_copy_changes_nans,
        a_fused_launch_has_limits,
        division_by_a_number_multiplies,
        syncs_and_bytes_are_counted,
        a_download_ends_when_the_host_waits,
        each_thread_has_its_device_and_stream,
        a_graph_runs_only_when_replayed,
        a_capture_refuses_what_cuda_does,
        one_rank_stands_for_a_large_job,
    ],
)
def test_it_behaves_as_cuda(lone_sim_workers, program):
    assert lone_sim_workers.run(without_faults, program) == [None]


def a_collective_has_its_own_stream(is_correct):
    work = dist.all_reduce(x := ones(), async_op=True)
    if is_correct:
        work.wait()
    return x.add_(1)


def a_wait_orders_only_the_current_stream(is_correct):
    x, side = ones(), side_stream()
    dist.all_reduce(x, async_op=True).wait()
    with torch.sim.stream(None if is_correct else side):
        return x.add_(1)


def a_blocking_call_is_on_the_current_stream(is_correct):
    x = ones()
    with torch.sim.stream(side_stream() if is_correct else torch.sim.Stream()):
        with simulated.counting() as counts:
            dist.all_reduce(x)
        assert (counts.stream_waits, counts.host_syncs) == (0, 0)
        return x.add_(1)


def a_collective_keeps_its_tensors_until_the_wait(is_correct):
    work = dist.all_reduce(ones(), async_op=True)
    if not is_correct:
        with torch.sim.stream(torch.sim.Stream()):
            work.wait()


def a_message_records_its_stream(is_correct):
    rank, received = dist.get_rank(), ones()
    works = dist.isend(ones(), rank ^ 1), dist.irecv(received, rank ^ 1)
    with torch.sim.stream(None if is_correct else torch.sim.Stream()):
        for work in works:
            work.wait()
    return received.add_(1)


@pytest.mark.parametrize(
    ("program", "fault"),
    [
        (a_collective_has_its_own_stream, "race"),
        (a_wait_orders_only_the_current_stream, "race"),
        (a_blocking_call_is_on_the_current_stream, "race"),
        (a_collective_keeps_its_tensors_until_the_wait, "early free"),
        (a_message_records_its_stream, "race"),
    ],
)
def test_the_group_orders_streams_as_nccl(sim_workers, program, fault):
    assert sim_workers.run(faults_of, program, False) == [{fault}] * 4
    assert sim_workers.run(faults_of, program, True) == [set()] * 4


def refusals(place):
    for tensor, message in [
        (torch.ones(4), "No backend type"),
        (ones()[:, :2], "contiguous"),
        (torch.ones(4, device="sim:1"), "Duplicate GPU"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            dist.all_reduce(tensor)


def a_captured_collective(place):
    x, graph = ones(1), torch.sim.CUDAGraph()
    with torch.sim.graph(graph):
        dist.all_reduce(x, async_op=True).wait()
    graph.replay()
    graph.replay()
    assert x.item() == 16


def a_scenario_with_a_race_fails(place):
    with pytest.raises(AssertionError, match=r"race: test_simulated\.py"):
        at_place(place.rank, "sim", lambda _: write_after_read(False).numel(), ())


@pytest.mark.parametrize(
    "scenario", [refusals, a_captured_collective, a_scenario_with_a_race_fails]
)
def test_on_every_rank(sim_workers, scenario):
    assert Four(sim_workers, "sim").run(scenario) == [None] * 4
