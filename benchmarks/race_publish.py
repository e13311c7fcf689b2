"""Publishes a model from 2 trainers to 2 servers, beside a broadcast and the bare transport."""

import argparse
import math
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
import torch.distributed as dist
from race_dtensor import torch_placements
from race_sync import weights
from timing import on_local_ranks, say
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

import shardplan as sp
from shardplan.executor.readers.nixl import Agent, Regions

TRAINERS, SERVERS = [0, 1], [2, 3]


def shard_of(whole, placement, place):
    return whole.chunk(2, placement.dim)[place] if placement.is_shard() else whole


def model(mesh, is_trainer):
    """Return this rank's DTensors, and the shards that a server should end with."""
    tensors, due, place = {}, {}, mesh.get_local_rank()
    for seed, (name, shape, (_, served)) in enumerate(weights()):
        whole = torch.rand(shape, generator=torch.manual_seed(seed))
        (placement,) = torch_placements("S(0)" if is_trainer else served)
        due[name] = shard_of(whole, placement, place).clone(memory_format=torch.contiguous_format)
        tensors[name] = DTensor.from_local(due[name].clone(), mesh, [placement])
    return tensors, due


def gather_and_broadcast(tensors, is_trainer):
    """The usual sync: the first trainer sends each whole tensor, and servers keep their slices."""
    group, rank = dist.new_group([0, *SERVERS]), dist.get_rank()
    buffer = torch.zeros(max(tensor.numel() for tensor in tensors.values()))

    def sync():
        for tensor in tensors.values():
            whole = tensor.full_tensor() if is_trainer else buffer[: tensor.numel()]
            if rank != 1:
                dist.broadcast(whole.view(-1), 0, group)
            if not is_trainer:
                own = shard_of(whole.view(tensor.shape), tensor.placements[0], rank - 2)
                tensor.to_local().copy_(own)

    return sync


def bare_tcp(buffers, is_trainer):
    """One socket from each trainer to each server, with a thread for each at both ends."""
    listener, ports = socket.create_server(("127.0.0.1", 0)), [None] * 4
    dist.all_gather_object(ports, listener.getsockname())
    if is_trainer:
        sockets = [listener.accept()[0] for _ in SERVERS]
    else:
        sockets = [socket.create_connection(ports[peer]) for peer in TRAINERS]
    threads = ThreadPoolExecutor(2)

    def move(own, buffer):
        memory = buffer.numpy().data
        return own.sendall(memory) if is_trainer else own.recv_into(memory, 0, socket.MSG_WAITALL)

    return lambda: list(threads.map(move, sockets, buffers))


def bare_gloo(buffers, is_trainer):
    """One message from each trainer to each server."""
    post, peers = (dist.isend, SERVERS) if is_trainer else (dist.irecv, TRAINERS)

    def send():
        for work in [post(buffer, peer) for buffer, peer in zip(buffers, peers, strict=True)]:
            work.wait()

    return send


def bare_nixl(buffers, is_trainer):
    """One read by each server from each trainer."""
    agent, told = Agent(), [None] * 4
    agent.register(buffers)
    dist.all_gather_object(told, (agent.metadata(), [own.data_ptr() for own in buffers]))
    reads = []
    for peer, buffer in zip(() if is_trainer else TRAINERS, buffers, strict=False):
        agent.meet(peer, told[peer][0])
        starts = buffer.data_ptr(), told[peer][1][dist.get_rank() - 2]
        reads.append((peer, *(Regions([start], -1) for start in starts), [len(buffer)]))

    def read():
        for request in [agent.start_read(*one) for one in reads]:
            agent.wait(request, 60)

    return read


def measured(call):
    """Return the slowest rank's seconds, and the bytes that the loopback interface has carried."""
    dist.barrier()
    before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    dist.barrier()
    started = time.perf_counter()
    call()
    seconds = torch.tensor(time.perf_counter() - started)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds), psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before


def main(transport, laps):
    is_trainer = dist.get_rank() in TRAINERS
    mesh = [DeviceMesh("cpu", ranks) for ranks in (SERVERS, TRAINERS)][is_trainer]
    tensors, due = model(mesh, is_trainer)
    floor = sum(4 * math.prod(shape) * (1 + (to == "R")) for _, shape, (_, to) in weights())
    if is_trainer:
        end = sp.Publisher(tensors, "127.0.0.1:0", mesh.get_group(), transport=transport)
    dist.broadcast_object_list(address := [end.address if is_trainer else None])
    if not is_trainer:
        end = sp.Subscriber(tensors, address[0], mesh.get_group())
    buffers = [torch.ones(floor // 4, dtype=torch.uint8) for _ in range(2)]
    calls = {
        "`publish()` and `pull()`": end.publish if is_trainer else end.pull,
        "Gather and broadcast": gather_and_broadcast(tensors, is_trainer),
        "`publish()`: the trainer's pause": end.publish if is_trainer else lambda: None,
        "`pull()`": (lambda: None) if is_trainer else end.pull,
        "Bare transport": {"tcp": bare_tcp, "nixl": bare_nixl}[transport](buffers, is_trainer),
        "Bare gloo": bare_gloo(buffers, is_trainer),
    }
    for call in list(calls.values())[:2]:
        for tensor in () if is_trainer else tensors.values():
            tensor.to_local().zero_()
        call()
        assert all(torch.equal(tensors[name].to_local(), due[name]) for name in due)
    results = [[measured(call) for call in calls.values()] for _ in range(laps + 1)][1:]
    for name, tensor in tensors.items():  # a stale read would pass the check above
        due[name] += 1
        tensor.to_local().add_(is_trainer)
    calls["`publish()` and `pull()`"]()
    assert all(torch.equal(tensors[name].to_local(), due[name]) for name in due)
    say(f"| {transport}, {len(tensors)} tensors, {floor / 2**20:.0f} MiB | ms | Loopback / floor |")
    say("|-|-:|-:|")
    seconds = []
    for label, own in zip(calls, zip(*results, strict=True), strict=True):
        taken, carried = map(statistics.median, zip(*own, strict=True))
        seconds.append(taken)
        say(f"| {label} | {taken * 1e3:.0f} | {carried / floor:.3f} |")
    ours, theirs, _, pull, bare, _ = seconds
    say(f"\nIt is {theirs / ours:.2f} times as fast, and a pull takes {pull / bare:.2f} x bare.")
    end.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transport", choices=["tcp", "nixl"], default="tcp")
    parser.add_argument("--laps", type=int, default=9)
    options = parser.parse_args()
    on_local_ranks(4, main, options.transport, options.laps)
