"""An engine's interpreter that stays running, since each process of a server spends half a minute
on its imports.

    with Resident("sglang") as resident:
        resident.plant("no all reduce")
        driftline.check(model, model, engine="sglang", engine_python=resident.python)

`python` is a script that hands its work to the resident process. That has imported the engine, and
forks wherever the engine would spawn. As the worker of a check, it also keeps the server started
until a check needs other options. A script, or `-m MODULE`, runs in a fork.
"""

import contextlib
import json
import multiprocessing
import multiprocessing.connection
import multiprocessing.util
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from importlib import import_module
from pathlib import Path

from driftline.engines.server_process import PRIVATE

ROOT = Path(__file__).resolve().parents[2]
IMPORTS = {
    "sglang": ["sglang.srt.entrypoints.http_server", "sglang.srt.model_executor.model_runner"],
    "vllm": ["vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker"],
}
RELAY = """#!{python} -S
import json, os, socket, sys
link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
link.connect({address!r})
handed = 3 if sys.argv[1] == "-c" else 1
socket.send_fds(link, [json.dumps([sys.argv[1:], dict(os.environ)]).encode()], [handed])
os.close(handed)
link.recv(1)
"""


def interpreter(engine: str) -> Path:
    """The one that `make build/ENGINE` installs."""
    return ROOT / "build" / engine / "bin/python"


def environment() -> dict[str, str]:
    folders = [ROOT / "python", ROOT, ROOT / "testkit/servers/site"]
    # Compiling the engine's sources takes as long again as importing them.
    variables = {"PYTHONPATH": os.pathsep.join(map(str, folders)), "PYTHONDONTWRITEBYTECODE": ""}
    return os.environ | PRIVATE | variables


class Resident(contextlib.AbstractContextManager):
    def __init__(self, engine: str, compiles: bool = False) -> None:
        self.engine, self._scratch = engine, tempfile.TemporaryDirectory(prefix="resident-")
        self.folder = Path(self._scratch.name)
        self.python, address = self.folder / "python", str(self.folder / "socket")
        self.python.write_text(RELAY.format(python=sys.executable, address=address))
        self.python.chmod(0o755)
        self.plant("")
        variables = {"PLANTED_FAULT_FILE": str(self.folder / "fault"), "OMP_NUM_THREADS": "1"}
        variables |= {"SGLANG_USE_CPU_ENGINE": "1", "TORCHDYNAMO_DISABLE": str(int(not compiles))}
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address)
            listener.listen()
            self._process = subprocess.Popen(
                [interpreter(engine), "-m", __name__, engine, str(listener.fileno()), self.folder],
                env=environment() | variables,
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        self.session = self._process.pid

    def plant(self, fault: str) -> None:
        """From the next pass on. "" takes the last one out again."""
        (self.folder / "next").write_text(fault)
        (self.folder / "next").replace(self.folder / "fault")

    def __exit__(self, *_: object) -> None:
        self._process.communicate()
        self._scratch.cleanup()


def _fork_for_spawn() -> None:
    fork = multiprocessing.get_context("fork")

    def pipe(duplex=True):
        """A spawned child has only the second end, and sees when its parent closes the first."""
        ours, theirs = multiprocessing.connection.Pipe(duplex)
        multiprocessing.util.register_after_fork(ours, type(ours).close)
        return ours, theirs

    multiprocessing.context._concrete_contexts["spawn"] = fork
    serving = multiprocessing.context.ForkContext()
    serving.Pipe = pipe
    import_module("driftline.engines.server_process").SPAWN = serving


class _Servers:
    """Takes the place of ServerProcess, and outlives the check."""

    def __init__(self, scratch: str) -> None:
        self._scratch, self._key, self._kept = scratch, "", None

    def __call__(self, kind, options, records, threads, _scratch):
        from driftline.engines.server_process import ServerProcess

        key = repr((sorted(options.items()), records))
        if self._kept is None or key != self._key or not self._kept._process.is_alive():
            self.stop()
            self._key, self._kept = (
                key,
                ServerProcess(kind, options, records, threads, self._scratch),
            )
        self._kept.stop = lambda: None
        return self._kept

    def stop(self) -> None:
        kept, self._kept = self._kept, None
        if kept is not None:
            type(kept).stop(kept)


def _run_in_fork(
    link: socket.socket, words: list[str], variables: dict[str, str], log: int
) -> None:
    """Until the script that asked for it ends."""

    def run() -> None:
        os.dup2(log, 1), os.dup2(log, 2)
        os.environ.update(variables)
        if dumping := sys.modules.get("sglang.srt.debug_utils.dumper"):  # it reads them on import
            dumping.dumper.__init__(config=dumping.DumperConfig.from_env())
        sys.argv = words[words[0] == "-m" :]
        (runpy.run_module if words[0] == "-m" else runpy.run_path)(sys.argv[0], run_name="__main__")

    import psutil

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    os.close(log)
    multiprocessing.connection.wait([link, process.sentinel])
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
    process.kill()
    process.join()


def main(engine: str, descriptor: int, scratch: str) -> None:
    from driftline.engines import serving
    from driftline.reference.server import serve

    def end_with_the_parent() -> None:
        os.read(0, 1)
        with contextlib.suppress(Exception):
            servers.stop()
        os.killpg(0, signal.SIGKILL)

    servers = serving.ServerProcess = _Servers(scratch)
    threading.Thread(target=end_with_the_parent, daemon=True).start()
    _fork_for_spawn()
    for module in IMPORTS[engine]:
        import_module(module)
    listener = socket.socket(fileno=descriptor)
    while True:
        with listener.accept()[0] as link:
            message, descriptors, *_ = socket.recv_fds(link, 1 << 20, 1)
            if not descriptors:  # the script was stopped before it could ask
                continue
            [handed] = descriptors
            words, variables = json.loads(message)
            if words[0] != "-c":
                _run_in_fork(link, words, variables, handed)
            else:
                with socket.socket(fileno=handed) as connection:
                    serve(connection)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
