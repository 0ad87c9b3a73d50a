"""The servers that editors start without Lockgate."""

import os
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from lockgate.config.files import Config
from lockgate.discovery import configs, editors
from lockgate.discovery.editors import Editor
from lockgate.discovery.obstacles import Obstacles
from lockgate.discovery.planning import Planner
from lockgate.protocol.errors import LockgateError
from lockgate.protocol.text import reason


class Outside(Struct, frozen=True):
    editor: Editor
    name: str
    project: str | None
    obstacle: str | None  # Why `install` would leave it.


def servers(config: Config, folder: Path) -> tuple[list[Outside], list[LockgateError]]:
    """For a user in `folder`. The errors are those of files that cannot be read."""
    found: list[Outside] = []
    errors: dict[str, LockgateError] = {}
    seen: set[Path] = set()  # Some editors share a file.
    for editor in editors.EDITORS.values():
        files, problems = configs.scan(editor, folder)
        errors |= {error.message: error for error in problems}
        own = [file for file in files if file.path.resolve() not in seen]
        seen.update(file.path.resolve() for file in files)
        if any(file.candidates for file in own):
            obstacles = Obstacles(editor, files, folder)
            found += (it for file in own for it in _of_file(editor, file, obstacles, config))
    return found, list(errors.values())


def _of_file(
    editor: Editor, file: configs.EditorFile, obstacles: Obstacles, config: Config
) -> Iterator[Outside]:
    for table in file.tables:
        if table.project and not os.path.isdir(table.project):  # noqa: PTH112
            continue
        for name in (it.name for it in table.candidates if it.enabled):
            obstacle = None
            try:
                obstacles.check(file.path, table, name)
                Planner(config, {}).plan(editor, file.path, table, name, "editor")
            except ValueError as error:
                obstacle = reason(error)
            yield Outside(editor, name, table.project, obstacle)
