"""Loading the graphs that a `langgraph.json` lists."""

import json
import os
import sys
from pathlib import Path
from typing import Any, Final

from dotenv import dotenv_values

from eventpregel.cli.failures import Failure
from eventpregel.cli.graphs import load_graph
from eventpregel.graph.compiled import CompiledGraph
from eventpregel.log.admin.exports.parsing import unique_keys

_HONOURED: Final = {"graphs", "env", "dependencies"}
_FOR_AN_IMAGE: Final = {
    *("$schema", "api_version", "base_image", "dockerfile_lines", "image_distro", "source"),
    *("keep_pkg_tools", "node_version", "pip_config_file", "pip_installer", "python_version"),
}
_CURES: Final = {
    "auth": "Serving without it would open every thread to every caller. Write it as a hook for"
    " --auth, and take the section out.",
    "http": "Use --origin for CORS, or mount create_app(...) in your own app, and take it out.",
    "store": "Compile the graph with the store that it needs, and take the section out.",
}


def load_project(file: str) -> dict[str, CompiledGraph]:
    """Its paths are taken from its own folder. A section that would be ignored is refused."""
    folder = Path(file).resolve().parent
    try:
        project = json.loads(Path(file).read_bytes(), object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise Failure(f"Cannot read {file} as JSON: {error}.") from None
    if not isinstance(project, dict) or not isinstance(project.get("graphs"), dict):
        project = {}
    for name in sorted(project.keys() - _HONOURED - _FOR_AN_IMAGE):
        if project[name]:
            cure = _CURES.get(name, "Take it out, if the graphs can do without it.")
            raise Failure(f"{file} has the section {name!r}, which is not supported. {cure}")
    references: dict[str, Any] = {
        name: entry.get("path") if isinstance(entry, dict) else entry
        for name, entry in project.get("graphs", {}).items()
    }
    if not references or not all(isinstance(each, str) for each in references.values()):
        raise Failure(f'{file} must list graphs, as in "graphs": {{"agent": "./agent.py:graph"}}.')
    _set_environment(file, folder, project.get("env") or {})
    for each in project.get("dependencies") or ():
        if str(each).startswith("."):
            sys.path[:0] = [
                str(root) for root in (folder / each / "src", folder / each) if root.is_dir()
            ]
    return {
        name: load_graph(str(folder / each) if ".py:" in each else each)
        for name, each in references.items()
    }


def _set_environment(file: str, folder: Path, env: Any) -> None:
    """What the environment has already wins. The file may be absent, as where it is deployed."""
    if not isinstance(env, str | dict):
        raise Failure(f'In {file}, "env" is the name of a file, or an object.')
    values = dotenv_values(folder / env, encoding="utf-8-sig") if isinstance(env, str) else env
    for name, value in values.items():
        try:
            if value is not None:
                os.environ.setdefault(name, str(value))
        except ValueError:
            raise Failure(
                f"The variable {name!r} of {file} cannot be set. Take any NUL out of it, and use a"
                " UTF-8 locale."
            ) from None
