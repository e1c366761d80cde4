from rlvitals_service.store import deleting, schema


def test_purging_removes_every_row_of_that_run_only(watched, store):
    def rows():
        with store.database.engine.connect() as connection:
            tables = [t for t in schema.metadata.tables.values() if t.name != "counters"]
            return {table.name: len(connection.execute(table.select()).all()) for table in tables}

    watched.around(300, k3=0.5)
    watched.alerts()
    store.pack()
    before = rows()
    watched.steps(2500, lambda _: {"k3": 0.5}, run="doomed")
    store.pack()
    with store.database.write() as tx:
        deleting.delete(tx, "doomed")
    assert {alert.run for alert in watched.alerts()} == {"r"}
    while deleting.purge(store.database):
        pass
    # All that is left says which senders must not bring the run back.
    assert rows() == before | {"follower_state": before["follower_state"] + 1}
