"""Times rushlight beside ONNX Runtime and OpenVINO, in interleaved rounds, and checks what each computed."""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import pyplot

from models import workloads
from models.compressed import COMPRESSED

OURS = "rushlight"
FROM_PYTHON = "python"
PEERS = ("onnxruntime", "openvino")
GROUPS = {"main": workloads.MAIN, "compressed": COMPRESSED}
# The error against float64 may be this, or twice ONNX Runtime's.
ERROR_BOUND = 1e-5
# Beyond this, a peer has computed something else, and its time does not count.
PEER_ERROR_BOUND = 0.1
# On AVX2 the peers' sums of bytes saturate, which can cost a third. People deploy them so, and their time counts.
COMPRESSED_PEER_ERROR_BOUND = 0.5


@dataclass
class Result:
    name: str
    file_mb: float
    errors: dict[str, float] = field(default_factory=dict)
    rounds: dict[str, list[dict[str, float]]] = field(default_factory=dict)

    def median(self, runtime: str, key: str) -> float:
        return statistics.median(report[key] for report in self.rounds[runtime]) if runtime in self.rounds else math.inf

    def ratio(self, key: str = "p50_ms") -> float:
        """The faster peer's figure over rushlight's."""
        return min(self.median(peer, key) for peer in PEERS) / self.median(OURS, key)

    def is_accurate(self) -> bool:
        return max(self.errors[OURS], self.errors[FROM_PYTHON]) <= max(
            ERROR_BOUND, 2 * self.errors.get("onnxruntime", 0)
        )


def relative_error(actual: list[Any], exact: list[Any]) -> float:
    """The worst relative L2 error among the outputs."""
    pairs = zip(actual, exact, strict=True)
    return max(float(np.linalg.norm(a.astype(np.float64) - b) / (np.linalg.norm(b) or 1)) for a, b in pairs)


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments

    def call(self, command: list[str], name: str, *options: str) -> subprocess.CompletedProcess[str]:
        stem = self.arguments.folder / name
        common = [f"{stem}.onnx", "--load-inputs", f"{stem}.npz", "--threads", str(self.arguments.threads)]
        return subprocess.run([*command, *common, *options], capture_output=True, text=True, check=False)

    def command(self, runtime: str, subcommand: str) -> list[str]:
        if runtime == OURS:
            return [str(self.arguments.program), subcommand, "--json"]
        return [sys.executable, str(Path(__file__).with_name("peer.py")), runtime]

    def outputs(self, runtime: str, name: str, *options: str) -> list[Any] | None:
        """None if a peer refuses the model."""
        with tempfile.TemporaryDirectory() as folder:
            saved = Path(folder) / "outputs.npz"
            done = self.call(self.command(runtime, "run"), name, "--save-outputs", str(saved), *options)
            if done.returncode != 0 and runtime == OURS:
                sys.exit(done.stderr)
            return list(np.load(saved).values()) if done.returncode == 0 else None

    def prepare(self, name: str) -> Result:
        model = self.arguments.folder / f"{name}.onnx"
        if not model.with_suffix(".npz").exists():
            workloads.write(name, self.arguments.folder)
        result = Result(name, model.stat().st_size / 1e6)
        exact = self.outputs(OURS, name, "--plan", "plain", "--precision", "f64")
        bound = COMPRESSED_PEER_ERROR_BOUND if name in COMPRESSED else PEER_ERROR_BOUND
        for runtime in (OURS, FROM_PYTHON, *PEERS):
            actual = self.outputs(runtime, name, *([] if runtime == OURS else ["--seconds", "0"]))
            if actual and exact:
                result.errors[runtime] = relative_error(actual, exact)
                if runtime == OURS or result.errors[runtime] <= bound:
                    result.rounds[runtime] = []
        return result

    def measure(self, name: str) -> Result:
        result = self.prepare(name)
        runtimes = list(result.rounds)
        for turn in range(self.arguments.rounds * len(runtimes)):
            # Each round starts with another runtime.
            runtime = runtimes[(turn + turn // len(runtimes)) % len(runtimes)]
            done = self.call(self.command(runtime, "bench"), name, "--seconds", str(self.arguments.seconds))
            done.check_returncode()
            result.rounds[runtime].append(json.loads(done.stdout))
        return result


def row(*cells: str) -> str:
    return "| " + " | ".join(cells) + " |"


def figure(value: float) -> str:
    return "refused" if math.isinf(value) else np.format_float_positional(value, 3, fractional=False, trim="-")


def latency_row(result: Result) -> str:
    times = [figure(result.median(runtime, "p50_ms")) for runtime in (OURS, FROM_PYTHON, *PEERS)]
    errors = [f"{result.errors.get(runtime, math.nan):.1e}" for runtime in (OURS, "onnxruntime")]
    return row(result.name, *times, f"{result.ratio():.2f}×", *errors)


def start_up_row(result: Result) -> str:
    times = [figure(result.median(runtime, "first_result_ms")) for runtime in (OURS, *PEERS)]
    memory = [f"{result.file_mb:.0f}", f"{result.median(OURS, 'peak_rss_mb'):.0f}"]
    return row(result.name, *times, f"{result.ratio('first_result_ms'):.2f}×", *memory)


def draw_chart(results: list[Result], path: Path) -> None:
    ranked = sorted(results, key=Result.ratio)
    _, axes = pyplot.subplots(figsize=(7, 0.28 * len(ranked) + 1), layout="constrained")
    colours = ["#b45309" if result.name in workloads.MAIN else "#a8a29e" for result in ranked]
    bars = axes.barh([r.name for r in ranked], [r.ratio() - 1 for r in ranked], left=1, color=colours, log=True)
    axes.bar_label(bars, [f"{result.ratio():.2f}×" for result in ranked], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlim(0.7, 2 * ranked[-1].ratio())
    axes.set_xlabel("speed relative to the faster peer (grey: not among the main workloads)")
    axes.spines[["top", "right"]].set_visible(False)
    pyplot.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*workloads.MAIN, *workloads.OTHERS, *COMPRESSED]
    parser.add_argument("names", nargs="*", default=known, help=f"main, compressed, or of: {' '.join(known)}")
    parser.add_argument("--program", type=Path, default=Path("build/bin/rushlight"))
    parser.add_argument("--folder", type=Path, default=Path("build/workloads"), help="where the models are kept")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1, help="for each runtime in each round")
    parser.add_argument("--chart", type=Path, help="an image to draw the ratios in")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)

    print(", ".join(f"{peer} {version(peer)}" for peer in PEERS), f"on {arguments.threads} threads\n")
    print(
        row("median ms", OURS, "from Python", *PEERS, "ratio", "error", "onnxruntime's error"),
        row(*["---"] * 8),
        sep="\n",
    )
    results: list[Result] = []
    for name in (member for given in arguments.names for member in GROUPS.get(given, [given])):
        results.append(Bench(arguments).measure(name))
        print(latency_row(results[-1]), flush=True)
    for group, members in GROUPS.items():
        if ratios := [result.ratio() for result in results if result.name in members]:
            print(f"\ngeometric mean over {len(ratios)} {group} workloads: {statistics.geometric_mean(ratios):.2f}×")
    print("", row("load and first run, ms", OURS, *PEERS, "ratio", "file MB", "peak MB"), row(*["---"] * 7), sep="\n")
    print(*map(start_up_row, results), sep="\n")
    if arguments.chart:
        draw_chart(results, arguments.chart)
    if inaccurate := [result.name for result in results if not result.is_accurate()]:
        sys.exit(f"too far from float64: {', '.join(inaccurate)}")


if __name__ == "__main__":
    main()
