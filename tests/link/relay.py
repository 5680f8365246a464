"""What lies on the path between two of a test's own sockets."""

import contextlib
import socket
import threading


class Relay:
    """Passes one connection on to `port` on loopback. It keeps all that it sees, and may change the nth byte."""

    def __init__(self, port, flips_at=-1):
        self.seen = bytearray()
        self._flips_at = flips_at
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._serve, args=(port,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.close()

    def _serve(self, port):
        with self._listener.accept()[0] as near, socket.create_connection(("127.0.0.1", port)) as far:
            back = threading.Thread(target=self._pass_on, args=(far, near), daemon=True)
            back.start()
            self._pass_on(near, far)
            back.join()

    def _pass_on(self, source, target):
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 16)):
                if 0 <= (index := self._flips_at - len(self.seen)) < len(data):
                    data[index] ^= 1
                self.seen += data
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
