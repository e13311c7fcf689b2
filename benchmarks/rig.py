"""Runs a command on several hosts of one Linux machine, joined by a slow network.

Each host is a network namespace. Every rank gets the variables that torchrun would set.
Needs root, and ip and tc from iproute2.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

INTERFACE = "rig0"


def ip(*words):
    done = subprocess.run(["ip", *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"Error: 'ip {' '.join(map(str, words))}' failed: {done.stderr.strip()}")


@dataclass
class Rig:
    hosts: list[str]
    ranks_per_host: int

    def run(self, command):
        """The first exit status that is not 0, or 0. No rank outlives the call."""
        ranks = len(self.hosts) * self.ranks_per_host
        with ExitStack() as stack:
            processes = []
            for rank in range(ranks):
                host, local_rank = divmod(rank, self.ranks_per_host)
                variables = {
                    "RANK": rank,
                    "WORLD_SIZE": ranks,
                    "LOCAL_RANK": local_rank,
                    "GROUP_RANK": host,
                    "MASTER_ADDR": address(0),
                    "MASTER_PORT": 29500,
                    "GLOO_SOCKET_IFNAME": INTERFACE,
                    "OMP_NUM_THREADS": 1,
                    # The store warns of every peer that has no host name.
                    "TORCH_CPP_LOG_LEVEL": "ERROR",
                }
                environment = os.environ | {name: str(value) for name, value in variables.items()}
                words = ["ip", "netns", "exec", self.hosts[host], *map(str, command)]
                processes.append(stack.enter_context(subprocess.Popen(words, env=environment)))
                stack.callback(processes[-1].kill)
            while None in (statuses := [process.poll() for process in processes]):
                if any(statuses):
                    break
                time.sleep(0.2)
            return next(filter(None, statuses), 0)


def address(host):
    return f"10.77.0.{host + 1}"


@contextmanager
def rig(hosts=2, ranks_per_host=2, rate="800mbit"):
    """Hosts on one switch, each limited to `rate` in each direction."""
    if sys.platform != "linux" or os.geteuid() or not all(map(shutil.which, ("ip", "tc"))):
        sys.exit("Error: The rig needs Linux, root, and ip and tc; install iproute2 and use sudo.")
    if not 2 <= hosts <= 250 or ranks_per_host < 1:
        sys.exit(f"Error: {hosts} hosts of {ranks_per_host} ranks is no rig; use 2 to 250 hosts.")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    switch, *names = (f"shardplan-{os.getpid()}-{name}" for name in ("switch", *range(hosts)))
    with ExitStack() as stack:
        # Links and queues live in the namespaces, and go with them.
        for name in (switch, *names):
            ip("netns", "add", name)
            stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        ip("-n", switch, "link", "add", "name", "fabric", "up", "type", "bridge")
        for host, name in enumerate(names):
            port = f"port{host}"
            peer = ("peer", "name", port, "netns", switch)
            ip("-n", name, "link", "add", INTERFACE, "type", "veth", *peer)
            ip("-n", name, "address", "add", f"{address(host)}/24", "dev", INTERFACE)
            ip("-n", name, "link", "set", "lo", "up")
            ip("-n", switch, "link", "set", port, "master", "fabric")
            for namespace, device in ((name, INTERFACE), (switch, port)):
                ip("-n", namespace, "link", "set", device, "mtu", 9000, "up")
                limit = ("tbf", "rate", rate, "burst", "256kb", "latency", "200ms")
                ip("netns", "exec", namespace, "tc", "qdisc", "add", "dev", device, "root", *limit)
        yield Rig(names, ranks_per_host)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--ranks-per-host", type=int, default=2)
    parser.add_argument("--rate", default="800mbit", help="in tc's units")
    parser.add_argument("command", nargs="+", help="what each rank runs; put -- before it")
    arguments = parser.parse_args()
    with rig(arguments.hosts, arguments.ranks_per_host, arguments.rate) as running:
        sys.exit(running.run(arguments.command))
