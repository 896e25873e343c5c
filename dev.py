"""Sets up `.venv` with nothing but Python, then runs one task in it.

python dev.py demo           the demo
python dev.py test [ARGS]    the tests, on every core; ARGS go to pytest, and --exhaustive adds the slow ones
python dev.py lint           ruff, mypy and import-linter
python dev.py docs           the documentation site, built strictly into site/
python dev.py bench [ARGS]   the benchmarks, beside the peers
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
BIN = ROOT / ".venv" / ("Scripts" if os.name == "nt" else "bin")

# Each task's dependency groups, and its commands. A task with groups also gets every extra.
TASKS = {
    "demo": ([], [["reactor", "demo"]]),
    "test": (["test"], [["pytest", "-n", "auto", "--dist", "loadgroup"]]),
    "lint": (
        ["test", "lint"],
        [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]],
    ),
    "docs": (["docs"], [["mkdocs", "build", "--strict"]]),
    "bench": (["bench"], [["python", "-m", "tests.benchmarks"]]),
}


def install(groups):
    import tomllib

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    extras = f"[{','.join(project['project']['optional-dependencies'])}]" if groups else ""
    wanted = [name for group in groups for name in project["dependency-groups"][group]]
    stamp = ROOT / ".venv" / "-".join(["installed", *groups])
    if stamp.exists() and stamp.read_text(encoding="utf-8") == repr(project):
        return
    print("Installing into .venv (once) ...", file=sys.stderr)
    if not any(BIN.glob("pip*")):
        venv.create(ROOT / ".venv", with_pip=True)
    run(
        [
            "python",
            "-m",
            "pip",
            "install",
            "--quiet",
            "--disable-pip-version-check",
            "-e",
            f".{extras}",
            *wanted,
        ]
    )
    stamp.write_text(repr(project), encoding="utf-8")


def run(command):
    if status := subprocess.call([str(BIN / command[0]), *command[1:]], cwd=ROOT):
        sys.exit(status)


def main(task=None, *arguments):
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Reactor needs Python 3.11 or newer.")
    if task not in TASKS:
        sys.exit(__doc__)
    groups, commands = TASKS[task]
    install(groups)
    if task == "test":  # The tests start hundreds of Pythons, and each would compile Reactor anew.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for command in commands:
        run([*command, *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
