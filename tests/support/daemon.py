"""A program that listens on a loopback port and keeps its files in a folder of its own."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.support.programs import child_process, free_port, is_listening, wait_until


class Daemon:
    """A context manager. Subclasses write their files in `prepare` and give the `command`."""

    def __init__(self):
        self.port = free_port()
        self.environment = None
        self.process = None
        self._running = ExitStack()
        self._resources = ExitStack()

    def prepare(self):
        """Called once, when `folder` exists."""

    def command(self):
        raise NotImplementedError

    def is_ready(self):
        return is_listening(self.port)

    def __enter__(self):
        with ExitStack() as resources:
            # Not pytest's tmp_path, which an unprivileged session could not enter.
            folder = resources.enter_context(tempfile.TemporaryDirectory(prefix="sftpost-test-"))
            self.folder = Path(folder).resolve()
            self.folder.chmod(0o755)
            self.log_file = self.folder / "log"
            self.log_file.touch()
            resources.callback(self.stop)
            self.prepare()
            self.start()
            self._resources = resources.pop_all()
        return self

    def __exit__(self, *_):
        self._resources.close()

    @property
    def pid(self):
        return self.process.pid

    @property
    def logs(self):
        """All that it has printed, over every start."""
        return self.log_file.read_text(errors="replace")

    def start(self):
        """Start, always on the same port, and wait until it serves."""
        self.process = self._running.enter_context(
            child_process(self.command(), log=self.log_file, env=self.environment, cwd=self.folder)
        )
        name = type(self).__name__
        wait_until(lambda: self.process.poll() is not None or self.is_ready(), 60, what=name)
        status = self.process.returncode
        assert status is None, f"{name} exited with status {status}:\n{self.logs}"

    def stop(self):
        """Kill it, dropping its live connections."""
        self._running.close()

    def restart(self):
        self.stop()
        self.start()

    def write(self, name, text, mode=0o644):
        """Write a file in `folder` and return its path."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(mode)
        return path
