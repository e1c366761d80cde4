"""A server of the Prometheus family, as a process on loopback."""

import subprocess

import urllib3

from tests.support.needs import PATIENCE, eventually, free_port


class Server:
    """Runs `command` for the length of a `with` block, which begins once `ready` answers."""

    def __init__(self, command, log, port=None, ready="/-/ready"):
        address = f"127.0.0.1:{port or free_port()}"
        self.url = f"http://{address}"
        self._command = [*command, f"--web.listen-address={address}"]
        self._log, self._ready = log, ready

    def __enter__(self):
        with self._log.open("w") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log)
        try:
            eventually(self._is_ready)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def get(self, path, **query):
        reply = self._request(path, query)
        assert reply.status == 200, reply.data
        return reply.json()

    def _request(self, path, query=None):
        assert self._process.poll() is None, self._log.read_text()
        url = self.url + path
        return urllib3.request("GET", url, fields=query, retries=False, timeout=PATIENCE)

    def _is_ready(self):
        try:
            return self._request(self._ready).status == 200
        except urllib3.exceptions.HTTPError:
            return False
