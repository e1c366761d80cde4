"""Reading back the configs that a sidecar has stored."""

import json


def recorded(sidecar, run):
    """Each launch's role, attempt, config and tags, from the run's export."""
    reply = sidecar.request("GET", "/v1/export", fields={"run": run, "format": "jsonl"})
    assert reply.status == 200, reply.data
    found = [
        (push["role"], push.get("attempt", 0), push.get("config", {}), push.get("tags", []))
        for push in map(json.loads, reply.data.splitlines())
        if "config" in push or "tags" in push
    ]
    return sorted(found, key=lambda each: each[:2])
