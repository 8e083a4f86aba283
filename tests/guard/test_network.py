"""The script reaches its own servers, and not those that the test starts on loopback."""

import os
import select
import socket

import pytest
from guard.running import guarded

SERVERS = {
    "tcp": (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
    "udp": (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
    "unix": (socket.AF_UNIX, socket.SOCK_STREAM, "server"),
    "unix-datagrams": (socket.AF_UNIX, socket.SOCK_DGRAM, "server"),
    "abstract": (socket.AF_UNIX, socket.SOCK_STREAM, f"\0fastmon-test-{os.getpid()}"),
}


def ways_to(family, kind, address):
    make = f"socket.socket({family.value}, {kind.value})"
    ways = [f"lambda: (client := {make}, client.connect({address}), client.send(b'x'))"]
    if kind == socket.SOCK_DGRAM:
        ways += [
            f"lambda: {make}.sendto(b'x', {address})",
            f"lambda: {make}.sendmsg([b'x'], [], 0, {address})",
        ]
    return f"print(*set(map(error_of, [{', '.join(ways)}])))"


@pytest.mark.parametrize("name", SERVERS)
def test_another_s_server_is_reached_only_with_the_flag(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    family, kind, address = SERVERS[name]
    with socket.socket(family, kind) as server:
        server.bind(address)
        if kind == socket.SOCK_STREAM:
            server.listen()
        script = ways_to(family, kind, repr(server.getsockname()))
        closed = guarded(tmp_path, script)
        assert closed.stdout == "ECONNREFUSED\n" and "kept from reaching" in closed.stderr
        assert "--allow-network" not in closed.stderr  # It did well without.
        assert "--allow-network" in guarded(tmp_path, script + "; sys.exit(3)", code=3).stderr
        assert select.select([server], [], [], 0)[0] == []
        assert guarded(tmp_path, script, "--allow-network").stdout == "None\n"
        assert select.select([server], [], [], 60)[0] == [server]


@pytest.mark.parametrize("name", SERVERS)
def test_its_own_server_is_reached(tmp_path, name):
    family, kind, address = SERVERS[name]
    script = f"""
server = socket.socket({family.value}, {kind.value}); server.bind({address!r})
if server.type == socket.SOCK_STREAM: server.listen()
{ways_to(family, kind, "server.getsockname()")}
{ways_to(family, kind, repr(address)) if family == socket.AF_UNIX else "print(None)"}
print((server.accept()[0] if server.type == socket.SOCK_STREAM else server).recv(1))
"""
    assert guarded(tmp_path, script).stdout == "None\nNone\nb'x'\n"
    assert list(tmp_path.iterdir()) == []


def test_a_port_is_the_scripts_only_at_the_address_that_it_has_bound(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        script = f"""
own = socket.create_server(('127.0.0.2', {port}))
print(*(error_of(socket.create_connection, (host, {port})) for host in ('127.0.0.2', '127.0.0.1', '0.0.0.0')))
"""
        assert guarded(tmp_path, script).stdout == "None ECONNREFUSED ECONNREFUSED\n"


def test_multiprocessing_works(tmp_path):
    script = """
import multiprocessing
with multiprocessing.get_context('fork').Manager() as manager: print(manager.list([1, 2])[1])
"""
    assert guarded(tmp_path, script).stdout == "2\n"


def test_trackers_are_off_whatever_the_user_set(tmp_path):
    variables = {"WANDB_MODE": "online", "MLFLOW_TRACKING_URI": "mine"}
    script = f"print(*map(os.getenv, {list(variables)}))"
    assert guarded(tmp_path, script, variables=variables).stdout == "disabled None\n"
