"""Run real reporters and a real sidecar through seeded faults, then check the store by a model.

python -m tests.faults.harness --kills 100 [--postgres]
"""

import argparse
import contextlib
import json
import os
import random
import resource
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import urllib3

from tests.faults.trainer import RANKS, value
from tests.support import model
from tests.support.needs import PATIENCE, ROOT, eventually
from tests.support.postgres import Postgres
from tests.support.sidecar import Sidecar

UNLIMITED = resource.RLIM_INFINITY


class LossyProxy(ThreadingHTTPServer):
    """Passes every push on, and loses some replies. It notes each step that was acknowledged."""

    daemon_threads = True

    def __init__(self, sidecar, seed):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.sidecar, self.rng = sidecar, random.Random(seed)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.acknowledged, self.seen = set(), Counter()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            proxy = self.server
            with contextlib.suppress(urllib3.exceptions.HTTPError, OSError):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                reply = proxy.sidecar.request("POST", self.path, body=body)
                proxy.seen[reply.status] += 1
                if reply.status == 200:
                    push = json.loads(body)
                    who = (push["attempt"], push.get("rank", 0))
                    proxy.acknowledged |= {
                        (*who, r["step"]) for r in push["records"] if "stats" in r
                    }
                    proxy.seen["repeats"] += reply.json()["duplicates"]
                if proxy.rng.random() < 0.1:
                    proxy.seen["lost replies"] += 1
                    return
                self.send_response(reply.status)
                self.send_header("Retry-After", reply.headers.get("Retry-After", "0"))
                self.end_headers()
                self.wfile.write(reply.data)

        def log_message(self, *_):
            pass


class Rank(subprocess.Popen):
    def __init__(self, harness, attempt, rank, first):
        words = [harness.proxy.url, harness.spool, attempt, rank, first]
        command = [sys.executable, "-m", "tests.faults.trainer", *map(str, words)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        super().__init__(command, cwd=ROOT, env=harness.env, text=True, **pipes)
        self.attempt, self.rank, self.first = attempt, rank, first
        self.reached = {"ended": first - 1, "acknowledged": first - 1}
        self.spool_failed = False
        self.reader = threading.Thread(target=self._read)
        self.reader.start()

    def _read(self):
        for word, step in map(str.split, self.stdout):
            self.reached[word] = int(step)


class Harness:
    def __init__(self, folder, seed, postgres=None):
        self.rng, self.postgres, self.spool = random.Random(seed), postgres, folder / "spool"
        self.skew_file = folder / "skew"
        self.skew_file.write_text("0".ljust(16))
        path = [str(Path(__file__).parent / "skew"), os.environ.get("PYTHONPATH", "")]
        self.env = os.environ | {
            "CLOCK_SKEW_FILE": str(self.skew_file),
            "PYTHONPATH": ":".join(path),
        }
        self.hanging = socket.create_server(("127.0.0.1", 0))  # It never accepts.
        flags = ["--webhook-url", f"http://127.0.0.1:{self.hanging.getsockname()[1]}/"]
        flags += ["--database-url", postgres.new_database()] if postgres else []
        self.sidecar = Sidecar(folder, *flags, "--keep-rank-steps", 10**9, env=self.env)
        self.proxy = LossyProxy(self.sidecar, seed)
        self.ranks, self.done = [], Counter()

    def run(self, kills):
        try:
            self.sidecar.start()
            self._launch()
            # From its first alert on, the receiver hangs.
            eventually(lambda: self.sidecar.get("/v1/alerts")["alerts"])
            others = [self.fill_sidecar_disk, self.fill_trainer_disk, self.jump_clock]
            others += [self.damage_spool] + [self.restart_database] * bool(self.postgres)
            faults = [(self.kill_sidecar, self.kill_trainers)[n % 2] for n in range(kills)]
            faults += others * max(1, kills // 25)
            self.rng.shuffle(faults)
            for fault in faults:
                time.sleep(self.rng.uniform(0.05, 0.6))
                fault()
                self.done[fault.__name__] += 1
            eventually(lambda: self.proxy.seen["repeats"] and self.proxy.seen["lost replies"])
            for rank in self.ranks[-RANKS:]:
                rank.stdin.close()
            assert [rank.wait(PATIENCE) for rank in self.ranks[-RANKS:]] == [0] * RANKS
            return self._check()
        finally:
            self._end_launch()
            self.sidecar.kill()
            self.proxy.shutdown()
            self.hanging.close()

    def kill_sidecar(self):
        self.sidecar.kill()
        self.sidecar.start()
        self._until_delivering()

    def kill_trainers(self):
        self._end_launch()
        self._launch()

    def damage_spool(self):
        self.sidecar.kill()
        time.sleep(0.5)
        self._end_launch()
        for path in self.spool.glob("*/*/*.records"):
            data, at = path.read_bytes(), self.rng.randrange(1 + path.stat().st_size)
            path.write_bytes(
                data[:at] + self.rng.choice([b"", self.rng.randbytes(9) + data[at + 9 :]])
            )
            attempt, _, number, _ = path.parent.name.split(".")
            self.ranks[(int(attempt) - 1) * RANKS + int(number)].spool_failed = True
        self.sidecar.start()
        self._launch()

    def fill_sidecar_disk(self):
        """With PostgreSQL only the log is on this disk."""
        refused = self.proxy.seen[503]
        with self._full_disk(self.sidecar.process.pid):
            eventually(lambda: self.postgres or self.proxy.seen[503] > refused)
        self._until_delivering()

    def fill_trainer_disk(self):
        rank = self.ranks[-1]
        with self._full_disk(rank.pid):
            self._until_delivering()
        rank.spool_failed = True

    def restart_database(self):
        self.postgres.stop()
        self.postgres.start()
        self._until_delivering()

    def jump_clock(self):
        with self.skew_file.open("r+") as file:
            file.write(str(self.rng.choice([-1, 1]) * self.rng.randrange(600, 10**6)).ljust(16))

    @contextlib.contextmanager
    def _full_disk(self, pid):
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, UNLIMITED))
        yield
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (UNLIMITED, UNLIMITED))

    def _launch(self):
        attempt = len(self.ranks) // RANKS + 1
        reached = min((rank.reached["ended"] for rank in self.ranks[-RANKS:]), default=0)
        first = max(0, reached - self.rng.randrange(5))
        self.ranks += [Rank(self, attempt, rank, first) for rank in range(RANKS)]
        # Once its second step is stored, so is the end of its first, which supersedes.
        second_steps = {(attempt, rank, first + 1) for rank in range(RANKS)}
        eventually(lambda: second_steps <= self.proxy.acknowledged)
        self._until_delivering()

    def _until_delivering(self):
        """So that the next fault strikes while pushes are in flight."""
        before = len(self.proxy.acknowledged)
        eventually(lambda: len(self.proxy.acknowledged) > before + 4)

    def _end_launch(self):
        for rank in self.ranks[-RANKS:]:
            rank.kill()
            rank.wait()
            rank.reader.join()

    def _check(self):
        stored, lost = [], Counter()
        for rank in self.ranks:
            query = {"run": "faults", "metric": "a", "by": "rank", "attempt": rank.attempt}
            series = self.sidecar.get("/v1/series", **query)["series"]
            points = [
                p for s in series if s["labels"]["rank"] == str(rank.rank) for p in s["points"]
            ]
            for point in points:
                once = (1, value(rank.attempt, rank.rank, point["step"]))
                assert (point["count"], point["sum"]) == once, f"counted twice: {point}"
                who = (rank.attempt, rank.rank, RANKS, rank.attempt, None)
                stored.append(model.Sent(*who, point["step"], True, point["sum"]))
            steps = {point["step"] for point in points}
            assert steps >= set(range(rank.first, rank.reached["acknowledged"] + 1))
            if not rank.spool_failed:
                lost[len(set(range(rank.first, rank.reached["ended"] + 1)) - steps)] += 1
        assert self.proxy.acknowledged <= {(r.attempt, r.rank, r.step) for r in stored}
        # A kill can fall between a step's values and its end, so its state is not modelled here.
        pooled = {
            s: found[1:] for s, found in model.observed(self.sidecar.points("faults", "a")).items()
        }
        assert pooled == {step: found[1:] for step, found in model.expected(stored).items()}
        assert 500 not in self.proxy.seen
        return {
            "faults": dict(self.done),
            "acknowledged records": len(self.proxy.acknowledged),
            "lost replies": self.proxy.seen["lost replies"],
            "repeats recognised": self.proxy.seen["repeats"],
            "ranks by the ended steps that they lost": dict(sorted(lost.items())),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--postgres", action="store_true")
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        postgres = Postgres().start() if args.postgres else None
        if postgres:
            stack.callback(postgres.remove)
        print(json.dumps(Harness(folder, args.seed, postgres).run(args.kills), indent=1))


if __name__ == "__main__":
    main()
