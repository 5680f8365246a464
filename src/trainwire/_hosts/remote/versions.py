"""Compares the hosts' software before a run starts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from trainwire._background import Notify
from trainwire._errors import ControllerError
from trainwire._hosts.provider import Software
from trainwire._net.explain.words import listing
from trainwire._protocol.login import HostFacts


def compare_versions(facts: Mapping[str, HostFacts], software: Software, python_version: str, notify: Notify) -> None:
    """Every host must have `python_version`, unless that is empty."""
    for name in filter(None, ("Python", software.framework)):
        hosts = defaultdict(list)
        for host, one in facts.items():
            hosts[one.versions.get(name, "an unknown version")].append(host)
        spread = "; ".join(f"{version} on {listing(names)}" for version, names in hosts.items())
        if name == "Python" and python_version and hosts.keys() != {python_version}:
            raise ControllerError(
                f"A training function runs only under the Python that packed it, {python_version}, "
                f"but the hosts have {spread}. {software.advice}"
            )
        if len(hosts) > 1:
            notify(f"warning: the hosts have different versions of {name}: {spread}")
