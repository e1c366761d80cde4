"""A simulated job that meets a seeded sequence of accidents, and is checked after every step."""

import random

from rlvitals.reporting.identity import Identity
from rlvitals.reporting.timeline import StepHistory
from tests.accidents import truth
from tests.accidents.ranks import Process

STEP_SECONDS = 20.0
STRAY_STEP = 1_000_000
HEALTHY_RATE, BAD_RATE = 0.02, 0.8
ERROR = "RuntimeError: CUDA out of memory"

ACCIDENTS = (
    "second_reporter",
    "idle_reporter",
    "roll_back",
    "stray_step",
    "relaunch",
    "resize",
    "restart_one_rank",
    "outage",
    "lose_spool_file",
    "replace_database",
)
FINALES = ("close", "die", "raise_exception", "go_bad")


class Job:
    """`monitor` is the sidecar's side: see `campaign.Monitor`.

    Attributes:
        launcher: Who gives the attempt: the `user`; the `clock`, which the ranks agree on; or
            `nobody`, as under Slurm's variables alone, where several ranks all use 0.
        step: The next one to train.
        dead: The processes whose spools have not been delivered yet.
        started: Every process so far.
        in_contact_at: When the sidecar last heard every rank of the live launch.
        raised: A process has raised, and no later launch has been heard in whole.
        story: What has happened, for the message of a failure.
    """

    def __init__(self, monitor, seed):
        self.monitor, self.rng = monitor, random.Random(seed)
        self.launcher = self.rng.choice(["user", "clock", "nobody"])
        self.step, self.launches, self.rate = self.rng.choice([0, 1, 500]), 0, HEALTHY_RATE
        self.stretches, self.processes, self.dead, self.started = [], [], [], []
        self.in_contact_at, self.raised, self.judged = self.now, False, set()
        self.story, self.met = [f"attempts by {self.launcher}"], []

    @property
    def now(self):
        return self.monitor.now

    @property
    def launch_was_heard(self):
        return any(process.was_heard for process in self.processes)

    def run(self):
        self._launch(self.rng.randint(1, 3))
        for accident in self.rng.choices(ACCIDENTS, k=self.rng.randint(1, 5)):
            self._train(self.rng.randint(1, 3))
            getattr(self, accident)()
        self._train(2)
        for process in self.processes + self.dead:
            process.unreachable_until = 0.0
        self._train(3)
        getattr(self, self.rng.choice(FINALES))()
        for process in self.started:
            for sender in process.senders:
                sender.stretch.doubted += sender.doubted_steps()
        truth.check_whole_steps_are_complete(self.stretches, self.monitor.points())

    # Accidents. One that can't happen just now does nothing.

    def second_reporter(self):
        process = self.rng.choice(self.processes)
        self._tell("second reporter", rank=process.rank)
        process.reporters.append(StepHistory())

    def idle_reporter(self):
        """Another process, such as a data loader's, opens a reporter and logs nothing."""
        if self.in_contact_at < self.now:
            return
        like = self.rng.choice(self.processes).senders[-1].identity
        alone = {"rank": 0, "world_size": 1, "attempt": self._attempt(1, self.now)}
        beside = {"rank": like.rank, "world_size": like.world_size, "attempt": like.attempt}
        who = self.rng.choice([alone, beside])
        ending = self.rng.choice([{"closed": True}, {"error": ERROR}, {}])
        self._tell("idle reporter", **who, **ending)
        who |= {"started": self.now + 1, "default_attempt": self.launcher != "user"}
        push = {"records": [], "gapless": True, "next_seq": 0, "sent_at": self.now + 1, **who}
        self.monitor.wait(1)
        self.monitor.commit([push, push | ending])

    def roll_back(self):
        earliest = max(self.stretches[-1].first, *(each.first for each in self.processes))
        if self.step - earliest < 2:
            return
        self.step = self.rng.randint(earliest, self.step - 2)
        self._tell("rollback", to=self.step)
        self.stretches.append(truth.Stretch(self.step, is_rollback=True))
        self._train(2)

    def stray_step(self):
        """Some ranks log one step under a wrong number, such as a count of tokens."""
        strays = self.rng.choice([self.processes, [self.rng.choice(self.processes)]])
        self._tell("stray step", ranks=[each.rank for each in strays])
        step, stretch = STRAY_STEP * len(self.story), self.stretches[-1]
        for process in strays:
            self._compute(process, step)
            process.end_step(step)
        stretch.doubted.append(range(step, step + 1))  # It may be shown or withdrawn.
        if len(strays) == len(self.processes):
            stretch.finished.add(step)

    def relaunch(self, world_size=None):
        """The job dies in the middle of a step, and resumes from a checkpoint."""
        got_to = [self.rng.choice(["start", "middle", "end"]) for _ in self.processes]
        for process, point in zip(self.processes, got_to, strict=True):
            if point != "start":
                self._compute(process, self.step)
            if point == "end":
                process.end_step(self.step)
        if set(got_to) == {"end"}:
            self.stretches[-1].finished.add(self.step)
        self._tell("death", got_to=got_to)
        for process in self.processes:
            self._kill(process, self.rng.choice([{}, {}, {}, {"error": ERROR}]))
        size, self.processes = world_size or len(self.processes), []
        self._tick(self.rng.choice([0.5, 5, 40, 300]))
        self.step = max(0, self.step - self.rng.choice([0, 1, 2, 5]))
        self._launch(size)

    def resize(self):
        self.relaunch(self.rng.choice([n for n in (1, 2, 3, 4) if n != len(self.processes)]))

    def restart_one_rank(self):
        """It goes on beside the others. Ranks that agree on an attempt can't do that alone."""
        if self.launcher == "clock" or len(self.processes) == 1:
            return
        old = self.rng.choice(self.processes)
        self._tell("lone restart", rank=old.rank)
        self._kill(old, {})
        self.monitor.wait(1)
        identity = old.senders[-1].identity
        self.processes[old.rank] = self._start(
            old.rank, identity.world_size, identity.attempt, old.skew
        )
        self.processes[old.rank].heard_at = old.heard_at

    def outage(self):
        cut_off = self.rng.choice([self.processes, [self.rng.choice(self.processes)]])
        steps = self.rng.choice([2, 4, 8])
        self._tell("outage", ranks=[each.rank for each in cut_off], steps=steps)
        for process in cut_off:
            process.unreachable_until = self.now + steps * STEP_SECONDS + 1

    def lose_spool_file(self):
        process = self.rng.choice(self.processes)
        process.unreachable_until = max(process.unreachable_until, self.now + 2 * STEP_SECONDS + 1)
        self._train(2)
        sender = process.senders[-1]
        start = self.rng.randrange(len(sender.backlog))
        lost = sender.backlog[start : start + self.rng.randint(1, 4)]
        self._tell("lost spool file", rank=process.rank, seqs=[each.seq for each in lost])
        sender.lose(lost)

    def replace_database(self):
        """It happens inside a step, between one rank's push and another's."""
        if any(each.skew for each in self.dead):
            return  # No live process would be left to show that its clock was wrong.
        self._tell("replaced database")
        self._compute_step()
        early = self.rng.choice(self.processes)
        if early.unreachable_until <= self.now:
            self.monitor.commit(early.take_pushes())
        for process in self.started:
            process.was_heard = False
            for sender in process.senders:
                sender.lose([each for each in sender.records if each not in sender.backlog])
        for stretch in self.stretches:
            stretch.known_from = truth.Stretch.known_from
        self.monitor.replace_database()
        self._tick(STEP_SECONDS)

    # Finales, in which the job has been healthy for a while and must now alert or not.

    def close(self):
        self._end("clean close", {"closed": True})
        self._expect("finished", alerts=[])

    def die(self):
        self._end("kill", {})
        self._expect("silent", alerts=["silent"])

    def raise_exception(self):
        self._end("exception", {"error": ERROR})
        self._expect("silent", alerts=["silent"], error=ERROR)

    def go_bad(self):
        self._tell("bad mask rate")
        self.rate = BAD_RATE
        self._train(3)
        self._expect("running", alerts=["mask_rate"])

    def _end(self, how, ending):
        self._tell(how)
        for process in self.processes:
            process.ending = ending
        self.raised = "error" in ending
        self.dead, self.processes = self.processes, []
        if "closed" in ending:
            self.in_contact_at = float("inf")
        self._tick(1)
        self._tick(2000)

    def _expect(self, state, alerts, error=None):
        run, size = self.monitor.describe(), self.started[-1].senders[0].identity.world_size
        shown = (run.state, run.error, run.step, run.roles[0].world_size)
        true = (state, error, self.step - 1, size)
        assert shown == true, f"the run's (state, error, step, size) is {shown}, and not {true}"
        firing = [alert.rule for alert in self.monitor.alerts() if alert.state == "firing"]
        assert firing == alerts, f"{firing} are firing at the end, and not {alerts}"

    # The job's ordinary life.

    def _launch(self, world_size):
        """Each rank is heard at once or some steps late, and its clock may be an hour out."""
        self.launches += 1
        self.stretches.append(truth.Stretch(self.step))
        wrong = self.rng.choice([0, 0, 3600, -3600])
        skews = [self.rng.choice([wrong, wrong, 0]) for _ in range(world_size)]
        lags = [self.rng.choice([0, 0, 1, 3]) for _ in range(world_size)]
        attempt = self._attempt(world_size, self.now + skews[0])
        self._tell("launch", size=world_size, attempt=attempt, skews=skews, lags=lags)
        if any(skews):
            self.met.append("wrong clock")
        for rank, (skew, lag) in enumerate(zip(skews, lags, strict=True)):
            self.monitor.wait(0.3)
            self.processes.append(self._start(rank, world_size, attempt, skew))
            self.processes[-1].unreachable_until = self.now + lag * (STEP_SECONDS + 1)
        self._tick(1)

    def _attempt(self, world_size, clock):
        if self.launcher == "user":
            return self.launches
        return 0 if self.launcher == "nobody" and world_size > 1 else int(clock)

    def _start(self, rank, world_size, attempt, skew):
        who = ("r", "trainer", rank, world_size, attempt, self.now + skew)
        self.started.append(Process(self, Identity(*who, self.launcher != "user"), skew))
        return self.started[-1]

    def _kill(self, process, ending):
        """Its spool is delivered at once, much later, or never."""
        if process.skew and not process.was_heard:
            self.monitor.commit(process.take_pushes())  # Or nobody could know of its wrong clock.
        fate = self.rng.choice(["delivered", "delivered", "late", "lost"])
        self._tell(f"{fate} spool", rank=process.rank, **ending)
        process.ending = ending
        self.raised |= bool(ending)
        if fate == "lost":
            for sender in process.senders:
                sender.lose(sender.backlog)
        else:
            process.unreachable_until = self.now + (fate == "late") * self.rng.choice([50, 400])
            self.dead.append(process)

    def _train(self, steps):
        for _ in range(steps):
            self._compute_step()
            self._tick(STEP_SECONDS)

    def _compute_step(self):
        for process in self.processes:
            self._compute(process, self.step)
            self._compute(process, self.step)
            process.end_step(self.step)
        self.stretches[-1].finished.add(self.step)
        self.step += 1

    def _compute(self, process, step):
        """One micro-batch. Its value is random, so no wrong set of records has the right sum."""
        for reporter in range(len(process.reporters)):
            value = self.rng.randrange(10**9)
            self.stretches[-1].observe(step, value)
            process.log(step, {"a": value, "rejection_fraction": self.rate}, reporter)

    def _tick(self, seconds):
        """Time passes, whoever can reach the sidecar pushes, and all is checked."""
        self.monitor.wait(seconds)
        heard = [each for each in self.processes + self.dead if each.unreachable_until <= self.now]
        self.rng.shuffle(heard)
        self.dead = [each for each in self.dead if each not in heard]
        split = self.rng.choice([0, self.rng.randint(0, len(heard))])
        for group in filter(None, (heard[:split], heard[split:])):
            pushes = [push for process in group for push in process.take_pushes()]
            if pushes and self.rng.random() < 0.1:
                pushes.append(self.rng.choice(pushes))  # Its reply was lost.
            self.monitor.commit(pushes)
            truth.check_complete_steps(self.stretches, self.monitor.points())
        self._check_new_alerts()
        if self.processes and all(each in heard for each in self.processes):
            self.in_contact_at, self.raised = self.now, False

    def _check_new_alerts(self):
        """Until the live launch is heard, the sidecar can only judge the one that died."""
        long_ago = self.now - self.monitor.timeout
        out_of_contact = self.in_contact_at < long_ago
        silent, missing = out_of_contact or self.raised, out_of_contact
        if self.launch_was_heard:
            unheard = [process.heard_at < long_ago for process in self.processes]
            silent, missing = all(unheard), any(unheard)
        deserved = {
            "silent": silent,
            "missing_rank": missing,
            "stalled": out_of_contact,
            "mask_rate": self.rate == BAD_RATE,
        }
        for alert in self.monitor.alerts():
            if alert.id not in self.judged:
                assert deserved.get(alert.rule), f"a false alert, {alert.rule}: {alert.message}"
                self.judged.add(alert.id)

    def _tell(self, event, **details):
        self.met.append(event)
        self.story.append(f"step {self.step}: {event} {details or ''}")
