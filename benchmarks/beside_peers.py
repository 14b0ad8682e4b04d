"""`dispatch bench` with vLLM and DeepGEMM as one more backend, and each workload's goal.

    python benchmarks/beside_peers.py [--op OP] [--json FILE] [--plot FILE]

It takes all the options of `dispatch bench`, and needs a Hopper GPU and vLLM 0.33.
"""

import argparse
import statistics
import sys
from dataclasses import asdict, dataclass

import goal
import peers

import dispatch
from dispatch._table import format_table, number
from dispatch.bench import Report
from dispatch.cli import bench


@dataclass(frozen=True)
class Row:
    """Times are in microseconds."""

    workload: str
    backend: str
    ours: float
    peer: float
    best: float
    floor: float
    goal: float
    our_host: float | None
    peer_host: float | None

    def cells(self) -> list[str]:
        times = map(number, (self.ours, self.peer, self.best, self.floor, self.goal))
        ratios = number(self.peer / self.ours, 2), number(self.ours / self.goal, 2)
        return [self.workload, self.backend, *times, *ratios, number(self.our_host), number(self.peer_host)]


HEADER = [
    *("workload", "backend", "ours µs", "peer", "best", "floor", "goal"),
    *("speed-up", "ours / goal", "our host", "peer host"),
]


def compare(report: Report) -> list[Row]:
    """A row for each workload that both the peer and another backend got right."""
    peer_of = {result.workload: result for result in report.results if result.backend == peers.NAME}
    rows = []
    for ours in report.results:
        peer = peer_of.get(ours.workload)
        if peer and peer is not ours and peer.device_us and ours.device_us:
            best = goal.best_us(ours.workload, peer.device_us, report.hardware)
            aim = goal.goal_us(peer.device_us, best, ours.floor_us)
            times = ours.device_us, peer.device_us, best, ours.floor_us, aim, ours.host_us, peer.host_us
            rows.append(Row(ours.workload, ours.backend, *times))
    return rows


def describe(rows: list[Row]) -> str:
    lines = [format_table(HEADER, [row.cells() for row in rows])]
    for backend in dict.fromkeys(row.backend for row in rows):
        own = [row for row in rows if row.backend == backend]
        speed_up = statistics.geometric_mean(row.peer / row.ours for row in own)
        over_goal = statistics.geometric_mean(row.ours / row.goal for row in own)
        lines.append(
            f"{backend}, geometric means of {len(own)} workloads: {speed_up:.2f}× the peer's speed, "
            f"{over_goal:.2f}× the goal's time; slower than the peer on {sum(r.ours > r.peer for r in own)}"
        )
    return "\n".join([*lines, "In the nvfp4 workloads, the peer reads an FP8 cache of the same keys."])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    bench.add_arguments(parser)
    arguments = parser.parse_args()
    arguments.backend = [*(arguments.backend or ["nvidia"]), peers.NAME]
    try:
        if arguments.list:
            return bench.run(arguments)
        with dispatch.registered(peers.dispatch_backend()):
            report = bench.measure(arguments)
    except ValueError as error:
        parser.error(str(error))
    rows = compare(report)
    text = f"{report}\n\n{describe(rows)}" if rows else str(report)
    bench.publish(arguments, report, text, report.as_json() | {"comparison": list(map(asdict, rows))})
    return 0 if report.ok else 1


if __name__ == "__main__":
    sys.exit(main())
