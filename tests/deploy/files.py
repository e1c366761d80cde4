"""The deployment's files, parsed."""

import yaml

from tests.support.needs import ROOT

DEPLOY = ROOT / "deploy"


def load(path):
    return yaml.safe_load(path.read_text())


SERVICES = load(ROOT / "docker-compose.yml")["services"]
NETWORK = ["-f", "docker-compose.yml", "-f", "deploy/network.yml"]


def environment(service):
    """The variables that a rendered service's container gets."""
    given = service.get("environment", {})
    return {name: value for name, value in given.items() if value is not None}


def stage(name):
    """One stage of the Dockerfile, as pairs of an instruction and its text."""
    lines = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    stages = {}
    for line in lines:
        word, _, text = line.partition(" ")
        if word == "FROM":
            current = stages[text.split()[-1]] = []
        elif word.isupper():
            current.append((word, text))
    return stages[name]
