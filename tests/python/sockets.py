"""Ways to look at the sockets of the processes that a test has started."""

import contextlib
import socket
import struct
import threading
from pathlib import Path


def listening(pid):
    """Returns each (address, port) that the process listens on. IPv6 addresses stay in hex."""
    sockets = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # It closed while we looked.
            sockets.add(str(link.readlink()))
    tables = [Path(f"/proc/{pid}/net", name) for name in ("tcp", "tcp6")]
    rows = [row.split() for t in tables if t.exists() for row in t.read_text().splitlines()[1:]]
    found = [
        row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets
    ]
    return {
        (
            socket.inet_ntoa(struct.pack("=I", int(host, 16))) if len(host) == 8 else host,
            int(port, 16),
        )
        for host, port in found
    }


@contextlib.contextmanager
def tap(port, corrupt_at=None):
    """Proxies a local port of the test. Yields the proxy's port and all the bytes that it relays.

    If ``corrupt_at`` is given, the proxy flips one bit of the byte at that offset.
    """
    seen, sockets = bytearray(), []

    def forward(source, target):
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(65536)):
                if corrupt_at is not None and len(seen) <= corrupt_at < len(seen) + len(data):
                    data[corrupt_at - len(seen)] ^= 1
                seen.extend(data)
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def serve():
        while True:
            try:
                outer = server.accept()[0]
            except OSError:
                return
            sockets.extend([outer, inner := socket.socket()])
            inner.connect_ex(("127.0.0.1", port))
            for ends in ((outer, inner), (inner, outer)):
                threading.Thread(target=forward, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        yield server.getsockname()[1], seen
        server.shutdown(socket.SHUT_RDWR)
    for each in sockets:
        each.close()
