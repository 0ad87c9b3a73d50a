"""A server that runs as a child process.

- Its stderr is drained from the start, and the last of it is kept for error messages.
- Its exit is noticed even while a grandchild holds the pipes open.
- It is stopped by closing its stdin, then TERM, then KILL, each sent to its whole group.
"""

import asyncio
import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from lockgate.model.server import STDERR_FOLLOWS
from lockgate.net.coalescing import CoalescingTransport
from lockgate.net.polling import wait_until_set, wait_while
from lockgate.protocol import text
from lockgate.protocol.errors import ServerError
from lockgate.protocol.framing import Lines
from lockgate.upstream import inherited, launch, sandbox
from lockgate.upstream.call import Call, Transport
from lockgate.upstream.egress import Egress, unavailable
from lockgate.upstream.egress.launching import Launcher
from lockgate.upstream.groups import Group
from lockgate.upstream.multiplexer import Multiplexer
from lockgate.upstream.peer import Peer
from lockgate.upstream.repositories import Watch

if TYPE_CHECKING:
    from lockgate.upstream.egress.relay import Relay

_WINDOWS = sys.platform == "win32"
_STDERR_KEPT, _STDERR_SHOWN = 16384, 2000
_LAST_OUTPUT_SECONDS = 0.25  # An exit can be noticed before the output that preceded it.


class StdioTransport(asyncio.SubprocessProtocol, Transport):
    name = "stdio"
    _process: asyncio.SubprocessTransport
    _stdin: CoalescingTransport
    _group: Group

    def __init__(self, mux: Multiplexer) -> None:
        self._mux, self._channel = mux, mux.channel
        self._lines = Lines(mux.channel.limits.message_bytes, mux.receive)
        self._stderr = b""
        self._stderr_lines = Lines(_STDERR_KEPT * 4, lambda _: None)
        self._exited = asyncio.Event()
        self._outputs = {1, 2}
        self._watching: tuple[Watch, asyncio.Task[None]] | None = None
        self._relay: Relay | None = None
        self._ending: asyncio.TimerHandle | None = None

    @classmethod
    async def start(cls, mux: Multiplexer, launcher: Launcher | None = None) -> "StdioTransport":
        """`launcher` is one that already waits, for a server with a list of hosts."""
        transport, channel = cls(mux), mux.channel
        target = channel.target
        # A wrapped server gets all that its editor would have given it.
        declared = {**(target.inherited or {}), **target.env}
        parent = os.environ if target.inherited is None else {}
        env = launch.environment(parent, declared, windows=_WINDOWS)
        cwd = target.cwd or str(Path.cwd())
        command = [transport._find(target.command[0], env, cwd), *target.command[1:]]
        try:
            if channel.egress:
                await transport._launch(command, env, cwd, channel.egress, launcher)
            elif target.permissions is not None:
                await transport._spawn_in_sandbox(command, env, cwd)
            else:
                await transport._spawn(command, env=env, cwd=cwd)
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else None
            message = f"The server could not be started: {reason or error}"
            raise channel.error("spawn_failed", message).never_ran() from None
        return transport

    def _find(self, program: str, env: dict[str, str], cwd: str) -> str:
        if not Path(cwd).is_dir():
            message = f"The server's working folder, {cwd}, does not exist"
            raise self._channel.error("spawn_failed", message).never_ran()
        if _WINDOWS:
            found = launch.find_windows(program, env, cwd, os.path.isfile)
        else:
            found = launch.find_posix(program, env, cwd)
        if found:
            return found
        where = (
            f"on PATH ({env.get('PATH', '')})" if Path(program).name == program else f"from {cwd}"
        )
        raise self._channel.error(
            "command_not_found",
            f"No program {program!r} was found {where}",
            "Install it, or give its full path as the entry's command.",
        ).never_ran()

    async def _spawn_in_sandbox(self, command: list[str], env: dict[str, str], cwd: str) -> None:
        plan = await self._plan(command, env, cwd)
        with tempfile.TemporaryFile() as file:
            line = sandbox.command_line(file, plan.options, plan.command)
            inherited.withhold()
            await self._spawn(line, env={}, cwd="/", pass_fds=[file.fileno()])
        self._watch(plan.watch)

    async def _launch(
        self,
        command: list[str],
        env: dict[str, str],
        cwd: str,
        egress: Egress,
        launcher: Launcher | None,
    ) -> None:
        """In a sandbox with a list of hosts."""
        if reason := unavailable():
            remedy = "Set `network` to true or false in its entry."
            raise ServerError("sandbox_unavailable", f"Here, {reason}", remedy=remedy).never_ran()
        with contextlib.ExitStack() as on_error:
            with contextlib.closing(launcher or await Launcher.start()) as launcher:
                plan = await self._plan(command, env, cwd)
                options = [*plan.options, *launcher.options(env)]
                line = sandbox.command_line(launcher.options_file, options, plan.command)
                self._adopt(launcher.process)  # Before anything runs that could outlive us.
                on_error.callback(self._process.close)
                on_error.callback(self._group.kill)
                channel = on_error.enter_context(launcher.run(line, self))
            from lockgate.upstream.egress.relay import Relay  # While the server starts.

            self._relay = Relay(egress, env)
            self._relay.serve(channel)
            on_error.pop_all()
        self._watch(plan.watch)

    async def _plan(self, command: list[str], env: dict[str, str], cwd: str) -> sandbox.Plan:
        target, limits = self._channel.target, self._channel.limits
        return await asyncio.to_thread(sandbox.plan, target, command, env, cwd, limits)

    def _watch(self, watch: Watch | None) -> None:
        if watch:
            self._watching = watch, asyncio.create_task(watch.run())

    async def _spawn(self, command: list[str], **options: Any) -> None:
        loop = self._channel.loop
        if sys.platform == "win32":
            options["creationflags"] = subprocess.CREATE_NO_WINDOW
        else:
            options["start_new_session"] = True
        options |= dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        if _WINDOWS and launch.is_batch(command[0]):
            line = launch.batch_line(command)
            process, _ = await loop.subprocess_shell(lambda: self, line, **options)
        else:
            process, _ = await loop.subprocess_exec(lambda: self, *command, **options)
        self._adopt(process)

    def _adopt(self, process: asyncio.SubprocessTransport) -> None:
        self._process = process
        self._stdin = CoalescingTransport(
            cast(asyncio.WriteTransport, self._process.get_pipe_transport(0))
        )
        confined = self._channel.target.permissions is not None
        try:
            self._group = Group(self._process.get_pid(), confined=confined)
        except OSError:
            self._process.close()
            raise

    def introduce(self, peer: Peer | None) -> None:
        """For a child that was started before its client came. The log gets what it has said."""
        self._channel.peer = peer
        whole = len(self._stderr) < _STDERR_KEPT
        self._log(self._stderr if whole else self._stderr.partition(b"\n")[2])

    async def send(self, call: Call, body: bytes) -> None:
        try:
            self._write(body)
        except ServerError as error:
            if self._ending is None or self._channel.version:
                self._mux.finish(call, error)
            # Otherwise the exit will soon fail the handshake, with all of the child's stderr.

    async def tell(self, body: bytes) -> None:
        if self._ending is None:
            self._write(body)

    def pause(self, paused: bool) -> None:
        output = cast(asyncio.ReadTransport | None, self._process.get_pipe_transport(1))
        if output and not output.is_closing():
            # The last answers of a child that has exited must be read before its calls are failed.
            pausing = paused and not self._exited.is_set()
            (output.pause_reading if pausing else output.resume_reading)()

    def stderr_tail(self) -> str:
        said = self._channel.mask(self._stderr).replace("\r\n", "\n").strip()[-_STDERR_SHOWN:]
        return f"{STDERR_FOLLOWS}{text.visible(said)}\n" if said else ""

    async def close(self) -> None:
        seconds = self._channel.limits.stop_seconds
        try:
            self._stdin.close()
            await wait_until_set(self._exited, seconds)
            if self._group.terminate():
                await wait_while(self._group.exists, seconds)
        finally:
            self._group.kill()
            try:
                await wait_until_set(self._exited, seconds)
            finally:
                self._process.close()
                if self._ending:
                    self._ending.cancel()
                if self._relay:
                    await self._relay.close()
                if self._watching:
                    watch, task = self._watching
                    task.cancel()
                    await asyncio.to_thread(watch.search)

    def _write(self, body: bytes) -> None:
        channel = self._channel
        if self._ending is not None or self._stdin.is_closing():
            why = self._exit_error()
            if channel.version:  # So that the host does not pick this connection again.
                self._mux.end(why, linger=True)
            raise why.never_ran().disconnected()
        if self._stdin.get_write_buffer_size() > channel.limits.message_bytes:
            raise channel.error("server_busy", "The server is not reading its input").never_ran()
        self._stdin.write(body + b"\n")

    # asyncio.SubprocessProtocol

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 1:
            self._lines.max_bytes = self._channel.limits.message_bytes
            for line in self._lines.feed(data):
                self._mux.receive(line)
        else:
            self._stderr = (self._stderr + data[-_STDERR_KEPT:])[-_STDERR_KEPT:]
            self._log(data)

    def _log(self, data: bytes) -> None:
        if peer := self._channel.peer:  # Whole lines, so that no secret is cut in two.
            for line in self._stderr_lines.feed(data):
                if isinstance(line, bytes):
                    peer.log(self._channel.mask(line))

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self._outputs.discard(fd)
        if fd == 1:
            self._mux.receive(self._lines.end())
        if fd != 2 or self._ending:  # A server may close its stderr and go on.
            self._schedule_end()

    def process_exited(self) -> None:
        self._exited.set()
        self.pause(False)
        self._schedule_end()

    def _schedule_end(self) -> None:
        done = self._exited.is_set() and not self._outputs
        if done and self._ending:
            self._ending.cancel()
        if done or self._ending is None:
            wait = 0 if done else _LAST_OUTPUT_SECONDS
            self._ending = self._channel.loop.call_later(wait, self._end)

    def _end(self) -> None:
        self._mux.end(self._exit_error())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._process = cast(asyncio.SubprocessTransport, transport)

    def _exit_error(self) -> ServerError:
        match self._process.get_returncode():
            case None:
                what = "closed its pipes"
            case int(status) if status < 0:
                what = f"was killed by signal {-status}"
            case status:
                what = f"exited with status {status}"
        if self._channel.target.permissions is not None and self._stderr.startswith(b"bwrap: "):
            message = f"The sandbox could not be set up{self.stderr_tail()}"
            return self._channel.error("sandbox_failed", message, "See docs/reference/sandbox.md.")
        remedy = egress.explain(0, failed=True) if (egress := self._channel.egress) else ""
        message = f"The server {what}{self.stderr_tail()}"
        return self._channel.error("server_exited", message, remedy)
