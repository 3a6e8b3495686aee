#!/usr/bin/env python3
"""The licences of the crates that tollfree depends on.

    licences.py check      fails if any crate of the workspace's build or tests has a licence that is not allowed
    licences.py notices    prints the licence texts of the crates in the command and the library

Both read only what cargo has downloaded for a build.
"""

import argparse
import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
# None of these asks more of a binary than that its notice goes with it.
ALLOWED = {"Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "ISC", "MIT", "Unicode-3.0", "Zlib"}
TARGET = "x86_64-unknown-linux-gnu"
NOTICE = re.compile("licen[cs]e|copying|copyright|notice", re.IGNORECASE)


@dataclass(frozen=True, order=True)
class Crate:
    title: str
    licence: str
    folder: Path


def is_met(expression: str, allowed: set[str]) -> bool:
    """Whether an SPDX expression can be met with these licences alone.

    >>> [is_met(text, {"MIT"}) for text in ["MIT", "GPL-3.0-only/MIT", "MIT OR Zlib AND ISC", "((Zlib) OR MIT)"]]
    [True, True, True, True]
    >>> [is_met(text, {"MIT"}) for text in ["", "MIT-0", "(MIT OR Zlib) AND ISC", "MIT WITH an-exception", "(MIT"]]
    [False, False, False, False, False]
    """
    if inner := re.search(r"\(([^()]*)\)", expression):
        verdict = "met" if is_met(inner[1], allowed) else "unmet"
        return is_met(expression.replace(inner[0], verdict), allowed | {"met"})
    choices = re.split(" OR |/", expression)
    return any(all(name.strip() in allowed for name in choice.split(" AND ")) for choice in choices)


def cargo(*arguments: str) -> str:
    command = ["cargo", *arguments, "--locked"]
    done = subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"licences: cargo {arguments[0]} failed")
    return done.stdout


def crates(*selection: str) -> list[Crate]:
    """The other people's crates that `cargo tree` lists. The metadata alone also has some that no feature enables."""
    tree = cargo("tree", "--prefix", "none", "--target", TARGET, *selection)
    used = {" ".join(line.split()[:2]) for line in tree.splitlines()}
    metadata = json.loads(cargo("metadata", "--format-version", "1", "--all-features", "--filter-platform", TARGET))
    known = (
        Crate(f"{entry['name']} v{entry['version']}", entry["license"] or "", Path(entry["manifest_path"]).parent)
        for entry in metadata["packages"]
        if entry["id"] not in metadata["workspace_members"]
    )
    return sorted(crate for crate in known if crate.title in used)


def check() -> None:
    every = crates("--workspace", "--all-features")
    refused = [crate for crate in every if not is_met(crate.licence, ALLOWED)]
    if refused:
        sys.exit("\n".join(f"licences: {crate.title} has {crate.licence!r}, which is not allowed" for crate in refused))
    print(f"licences: those of all {len(every)} crates are allowed")


def texts(crate: Crate) -> list[str]:
    files = sorted(file for file in crate.folder.iterdir() if NOTICE.match(file.name) and file.is_file())
    if files:
        return [file.read_text(encoding="utf-8").strip("\n") for file in files]
    # The text of this one names no holder, so any copy will do.
    if is_met(crate.licence, {"Apache-2.0"}):
        return [(CHECKOUT / "LICENSE-APACHE").read_text(encoding="utf-8").strip("\n")]
    sys.exit(f"licences: {crate.title} comes without the text of its licence, {crate.licence}")


def notices() -> None:
    users: dict[str, list[Crate]] = {}
    shipped = ["--package", "tollfree-cli", "--package", "tollfree-ffi", "--features", "tollfree-ffi/fabric"]
    for crate in crates(*shipped, "--edges", "normal,no-proc-macro"):
        for text in texts(crate):
            users.setdefault(text, []).append(crate)
    parts = ["tollfree and libtollfree.so contain these crates. Each text follows the crates that it comes from.\n"]
    for text, its_crates in users.items():
        titles = "".join(f"{crate.title} ({crate.licence})\n" for crate in its_crates)
        parts.append(f"{'=' * 79}\n{titles}{'=' * 79}\n\n{text}\n")
    sys.stdout.buffer.write("\n".join(parts).encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["check", "notices"])
    {"check": check, "notices": notices}[parser.parse_args().action]()
