"""A program written against an earlier release keeps working. released.txt lists its API."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest
from fastapi import FastAPI

import hijacks
from hw_plugin.config import settings
from hw_plugin_tools import cli
from hw_plugin_tools.endpoints import Endpoints

LINES = [
    line.partition(" ")
    for line in Path(__file__).with_name("released.txt").read_text().splitlines()
]


def released(kind):
    found = [rest for first, _, rest in LINES if first == kind]
    assert found
    return found


def test_names():
    for name in released("name"):
        assert pkgutil.resolve_name(":".join(name.rsplit(".", 1))) is not None


def test_switches_and_variables(monkeypatch):
    assert set(released("switch")) <= {hijack.toggle for hijack in hijacks.declared()}
    for name, value in (line.split("=") for line in released("variable")):
        assert name in settings.NAMES
        monkeypatch.setenv(name, value)
    settings.check()


def test_utilities_and_their_routes():
    from vllm.v1.engine import core_client

    hijacks.install()
    Endpoints().attach_router(app := FastAPI())
    routes = app.openapi()["paths"]
    assert "get" in routes["/v1/hw_plugin/patches"]
    for name, *parameters in (re.findall(r"\w+", line) for line in released("utility")):
        assert "post" in routes[f"/v1/{name}" if "profile" in name else f"/v1/hw_plugin/{name}"]
        for client in (
            core_client.InprocClient,
            core_client.SyncMPClient,
            core_client.AsyncMPClient,
        ):
            found = list(inspect.signature(getattr(client, name)).parameters)
            assert found[1 : 1 + len(parameters)] == parameters


def test_commands_and_their_flags(capsys):
    for command, *flags in map(str.split, released("command")):
        with pytest.raises(SystemExit, match="0"):
            cli.main([command, "--help"])
        assert set(flags) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))
