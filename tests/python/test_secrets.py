"""Tests TLS from a shared secret, for swarms, fixed groups and the store."""

import contextlib
import hmac
import os
import socket
import ssl
import subprocess
import threading

import numpy as np
import pytest

import thinwire as tw
from ranks import DEADLINE, Job, eventually, free_port, normal
from sockets import tap
from swarms import SECRET, average_all, swarm_of

PLAINTEXT = np.frombuffer(b"what nobody else should read...." * 4000, np.float32)


@pytest.mark.parametrize(
    "weak", ["", "hunter2", "a" * 64, "ab" * 32, SECRET[:31], SECRET[:20] + " " * 44]
)
def test_weak_secrets_are_refused(weak):
    for start in (lambda: tw.init(secret=weak), lambda: tw.Swarm("test", weak)):
        with pytest.raises(ValueError, match="too weak"):
            start()


def test_no_error_quotes_the_secret():
    for arguments in ({"secret": SECRET.encode()}, {"listen": 4747}, {"peers": [("127.0.0.1", 1)]}):
        with pytest.raises(TypeError) as raised:
            tw.Swarm(**{"run_name": "test", "secret": SECRET} | arguments)
        assert SECRET not in str(raised.value)


@pytest.mark.parametrize("engine", ["mpi", "torch"])
def test_engines_that_cannot_encrypt_are_refused(engine):
    with pytest.raises(ValueError, match="unencrypted"):
        tw.init(engine=engine, secret=SECRET)


def run_collectives(rank, secret):
    """Runs an all-reduce, and returns whether a broadcast of PLAINTEXT arrived intact."""
    with tw.init(engine="tcp", secret=secret) as group:
        x = normal(3_000_000, rank)
        group.all_reduce(x)
        np.testing.assert_array_equal(x, sum(normal(x.shape, peer) for peer in range(group.size)))
        return group.broadcast(PLAINTEXT * (rank == 0)).tobytes() == PLAINTEXT.tobytes()


@pytest.mark.parametrize("secret", [None, SECRET])
def test_a_secret_hides_a_groups_traffic(secret):
    with Job(3) as job, tap(job.port) as (port, seen):
        for rank in range(3):
            job.start(rank, run_collectives, secret, MASTER_PORT=str(port if rank else job.port))
        assert all(job.result(rank) for rank in range(3))
        assert (b"nobody else" in seen) == (b"TWP" in seen[:2000]) == (secret is None)


def test_a_bit_flipped_in_transit_raises_on_every_rank():
    with Job(2) as job, tap(job.port, corrupt_at=1_000_000) as (port, _):
        for rank in range(2):
            job.start(rank, run_collectives, SECRET, MASTER_PORT=str(port if rank else job.port))
        for rank in range(2):
            with pytest.raises(tw.PeerLostError):
                job.result(rank)


def test_a_group_refuses_another_secret_and_still_forms():
    with Job(2) as job:
        job.start(0, run_collectives, None, THINWIRE_SECRET=f"\ufeff{SECRET}\r\n")
        job.start("impostor", run_collectives, tw.make_secret(), RANK="1")
        with pytest.raises(tw.Error, match="another secret"):
            job.result("impostor")
        job.start(1, run_collectives, SECRET)
        assert job.result(0)


def store_worker(rank):
    with tw.init(secret=SECRET) as group, tw.ParameterStore(group) as store:
        store.init("x", short := PLAINTEXT[:500])  # Too short to go through shared memory.
        store.pull("x", out := np.empty_like(short))
        return out.tobytes() == short.tobytes()


def store_server(rank, address):
    tw.serve(address, workers=1, secret=SECRET)


def test_a_secret_hides_a_stores_traffic():
    with Job(1) as job, tap(own := free_port()) as (port, seen):
        job.start(0, store_worker, THINWIRE_STORE=f"127.0.0.1:{own}", THINWIRE_SERVERS="1")
        job.start(1, store_server, f"127.0.0.1:{port}")
        assert job.result(0)
        assert len(seen) > 4000
        assert b"nobody else" not in seen


def test_a_swarm_behind_a_forwarded_port_is_encrypted_and_survives_a_flipped_bit():
    with tap(own := free_port(), corrupt_at=100_000) as (port, seen):
        forwarded = {"listen": f"127.0.0.1:{own}", "announce": f"127.0.0.1:{port}"}
        with swarm_of(forwarded, {"kind": "client"}) as peers:
            assert peers[0].address == forwarded["announce"]
            xs = [PLAINTEXT.copy(), PLAINTEXT.copy()]
            assert average_all(peers, xs)[1].failures
            assert xs[1].tobytes() == PLAINTEXT.tobytes()
        assert b"nobody else" not in seen


def test_a_swarm_refuses_connections_without_its_secret_and_keeps_working():
    with swarm_of(2) as peers, contextlib.ExitStack() as strangers:
        entry = peers[0].address
        host, port = entry.split(":")
        for junk in [b"GET / HTTP/1.1\r\n\r\n", os.urandom(5000), b"\x16\x03\x01\xff\xff"] + [
            b""
        ] * 300:
            strangers.enter_context(socket.create_connection((host, port), DEADLINE)).sendall(junk)
        for run_name, secret in (("test", tw.make_secret()), ("other", SECRET)):
            with pytest.raises(tw.Error, match="another secret or run name"):
                tw.Swarm(run_name, secret, [entry])
        keyless = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        keyless.check_hostname, keyless.verify_mode = False, ssl.CERT_NONE
        with pytest.raises(OSError, match=r"(?i)alert|eof|reset"):
            keyless.wrap_socket(
                strangers.enter_context(socket.create_connection((host, port), DEADLINE))
            )
        with tw.Swarm("test", SECRET, [entry]) as third:
            assert len(average_all([*peers, third], [np.ones(3) for _ in range(3)])[0].members) == 3


def test_the_openssl_client_negotiates_only_tls_13_with_an_ephemeral_key():
    key = hmac.digest(f"thinwire token {SECRET}".encode(), b"tls swarm test", "sha256").hex()
    with swarm_of(1) as [peer]:
        command = [
            "openssl",
            "s_client",
            "-connect",
            peer.address,
            "-psk",
            key,
            "-psk_identity",
            "thinwire",
        ]
        new, old = (
            subprocess.run(
                [*command, version], input="", capture_output=True, text=True, timeout=DEADLINE
            )
            for version in ("-tls1_3", "-tls1_2")
        )
    assert "Reused, TLSv1.3" in new.stdout
    assert "Server Temp Key" in new.stdout
    assert old.returncode != 0


def test_a_certificate_is_no_substitute_for_the_secret(tmp_path):
    pem = tmp_path / "impostor.pem"
    make = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=thinwire"]
    subprocess.run(
        [*make, "-keyout", pem, "-out", pem], check=True, capture_output=True, timeout=DEADLINE
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    outcome = []

    def serve_with_certificate():
        try:
            outcome.append(context.wrap_socket(server.accept()[0], server_side=True).recv(100))
        except OSError as error:
            outcome.append(error)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve_with_certificate, daemon=True).start()
        with pytest.raises(tw.Error, match="certificate"):
            tw.Swarm("test", SECRET, [f"127.0.0.1:{server.getsockname()[1]}"])
    assert isinstance(eventually(lambda: outcome)[0], OSError)
