import contextlib
import socket
import threading
import time


class BadNetwork:
    """Passes connections from 127.0.0.2 to the same port of 127.0.0.1, and harms what comes back."""

    def __init__(self, port):
        self.flip_at = self.cut_at = None  # a position in each reply
        self.delay_s = 0.0  # for each 64 kB
        self._port = port
        self._sockets = [socket.create_server(("127.0.0.2", port))]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        for connection in self._sockets:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._sockets[0].accept()[0]
                far = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += [near, far]
                for ends in [(near, far, False), (far, near, True)]:
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target, is_reply):
        position = 0
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(65536)):
                if is_reply:
                    time.sleep(self.delay_s)
                    if self.flip_at is not None and 0 <= self.flip_at - position < len(data):
                        data[self.flip_at - position] ^= 1
                    if self.cut_at is not None and self.cut_at - position < len(data):
                        target.sendall(data[: max(0, self.cut_at - position)])
                        return  # and stays open, in silence
                position += len(data)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)
