"""A real PostgreSQL server on loopback."""

import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg

from tests.support.needs import free_port, program


class Postgres:
    def __init__(self):
        debian = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin/pg_ctl")), reverse=True)
        self.bin = Path(program("pg_ctl", *debian)).parent
        self.port = free_port()
        self._user = "postgres" if os.geteuid() == 0 else None  # The server refuses to be root.
        self._folder = Path(tempfile.mkdtemp(prefix="rlvitals-postgres-"))
        if self._user:
            shutil.chown(self._folder, self._user)
        self._control("init", "-o", "--no-sync --auth=trust --username=test --encoding=UTF8")

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k ''"
        self._control("start", "--wait", "-o", options, "-l", self._folder / "log")
        return self

    def stop(self):
        """As in a crash: the next start recovers from the write-ahead log."""
        self._control("stop", "--wait", "--mode", "immediate")

    def remove(self):
        self.stop()
        shutil.rmtree(self._folder)

    def new_database(self):
        """The address of an empty database."""
        name, server = f"test_{uuid.uuid4().hex}", f"postgresql://test@127.0.0.1:{self.port}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    def _control(self, *words):
        command = [self.bin / "pg_ctl", "--silent", "-D", self._folder / "data", *words]
        subprocess.run(command, check=True, user=self._user, cwd=self._folder)
