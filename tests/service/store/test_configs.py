"""Storing each launch's config and tags."""

import sqlalchemy as sa

from rlvitals_service.store import configs, deleting, schema, streams


def rows(store):
    with store.database.read() as tx:
        return tx.value(sa.select(sa.func.count()).select_from(schema.configs))


def test_many_ranks_store_one_copy_which_goes_with_its_run(store):
    push = {"run": "r", "records": [], "world_size": 1024}
    store.commit(*(push | {"rank": r, "config": {"rank": r}} for r in [5, *range(1024)]))
    with store.database.write() as tx:
        assert configs.latest(tx, "r").config == {"rank": 0}
    assert rows(store) == 1
    with store.database.write() as tx:
        deleting.delete(tx, "r")
        assert configs.latest_of_all(tx) == {}
    while deleting.purge(store.database):
        pass
    assert rows(store) == 0


def test_a_run_shows_its_latest_launch_that_logged_and_every_role_s_tags(store):
    for started, lr in ((20, 0.2), (10, 0.1)):  # They share an attempt, and the older comes late.
        store.step(1, {"a": 1}, role="driver", started=started, config={"lr": lr}, tags=[str(lr)])
    store.push(role="driver", started=30, attempt=1, config={"lr": "a bystander's"})
    store.step(1, {"a": 1}, started=21, tags=["worker"])
    store.step(1, {"a": 1}, role="eval", config={"temperature": 0})
    with store.database.read() as tx:
        latest = configs.latest(tx, "r")
        assert (latest.config, latest.tags) == ({"lr": 0.2}, ["worker", "0.2"])
        assert configs.latest_of_all(tx) == {"r": latest}
        driver = [each.config["lr"] for each in configs.history(tx, "r") if each.role == "driver"]
    assert driver == [0.1, 0.2, "a bystander's"]


def test_a_worker_has_the_config_of_the_driver_that_ran_beside_it(store):
    for attempt, started in ((1, 100), (2, 200)):
        record = {"step": attempt, "last": True, "time": started + 50}
        store.push(record, role="driver", attempt=attempt, started=started, config={"t": attempt})
    for attempt, started in ((11, 110), (12, 210), (13, 310)):
        store.step(attempt, {"a": 1}, attempt=attempt, started=started)
    with store.database.read() as tx:
        stream = streams.find(tx, "r", "trainer")
        workers = [streams.senders(tx, stream.id, attempt) for attempt in (11, 12, 13)]
        found = [configs.of_senders(tx, stream, each) for each in workers]
    assert found == [[{"t": 1}], [{"t": 2}], []]


def test_a_bad_config_gives_a_warning_and_costs_no_record(store):
    huge = {"password": "hunter22", "data": list(range(10_000))}
    for step, fields in enumerate([{"config": huge}, {"config": "a.yaml"}, {"tags": 7}]):
        reply = store.step(step, {"a": 1}, **fields)
        assert reply.accepted == 1 and reply.warnings
    with store.database.read() as tx:
        config = configs.latest(tx, "r").config
    assert (config["password"], config["(cut)"]) == ("[redacted]", True)
