"""A FUSE file system over a folder, with the limits that a bucket's mounter documents.

python bucket_mount.py KIND FOLDER MOUNT_POINT prints a line once it is mounted, and one for each finished upload.
It speaks the kernel's protocol (linux/fuse.h, 7.12) itself, so that the tests need no libfuse.
"""

import contextlib
import ctypes
import errno
import os
import struct
import sys

MOUNTPOINT = {"rename folder", "rename file", "reopen", "chmod"}
LIMITS = {
    "mountpoint": MOUNTPOINT | {"overwrite", "delete"},
    "mountpoint-allow-overwrite": MOUNTPOINT | {"delete"},
    "mountpoint-allow-overwrite-and-delete": MOUNTPOINT,
    "gcsfuse": {"rename folder"},
    "gcsfuse-hierarchical": set(),
}
OPERATIONS = {
    1: "lookup",
    3: "getattr",
    4: "setattr",
    9: "mkdir",
    10: "unlink",
    11: "rmdir",
    12: "rename",
    14: "open",
    15: "read",
    16: "write",
    18: "release",
    26: "init",
    27: "opendir",
    28: "readdir",
    35: "create",
}
UNANSWERED = {2, 36, 42}  # FORGET, INTERRUPT, BATCH_FORGET
ATOMIC_O_TRUNC, BIG_WRITES = 1 << 3, 1 << 5
SET_MODE, SET_SIZE = 1 << 0, 1 << 3


class Bucket:
    def __init__(self, folder, limits):
        self._limits = limits
        self._paths = {1: folder}
        self._listings = []
        self._written = {}

    def init(self, path, body):
        return struct.pack("4I2HI", 7, 12, 1 << 17, ATOMIC_O_TRUNC | BIG_WRITES, 0, 0, 1 << 17)

    def lookup(self, path, body):
        return self._entry(child(path, body))

    def getattr(self, path, body):
        return bytes(16) + attributes(path)

    def setattr(self, path, body):
        valid, _, _, size = struct.unpack_from("2I2Q", body)
        if valid & SET_MODE:
            self._refuse("chmod", errno.EPERM)
        if valid & SET_SIZE:
            os.truncate(path, size)
        return self.getattr(path, body)

    def mkdir(self, path, body):
        os.mkdir(folder := child(path, body[8:]))
        return self._entry(folder)

    def unlink(self, path, body):
        self._refuse("delete", errno.EPERM)
        os.unlink(child(path, body))

    def rmdir(self, path, body):
        os.rmdir(child(path, body))

    def rename(self, path, body):
        old, new = child(path, body[8:]), child(self._paths[struct.unpack_from("Q", body)[0]], body[8:].split(b"\0")[1])
        if not os.path.isdir(old):
            self._refuse("rename file", errno.ENOSYS)
        elif "rename file" in self._limits or os.listdir(old):  # gcsfuse does rename an empty one
            self._refuse("rename folder", errno.ENOSYS if "rename file" in self._limits else errno.EMFILE)
        os.rename(old, new)
        for node, known in self._paths.items():
            if known == new:
                self._paths[node] = b""
            elif known == old or known.startswith(old + b"/"):
                self._paths[node] = new + known.removeprefix(old)

    def open(self, path, body):
        (flags,) = struct.unpack_from("I", body)
        if flags & os.O_ACCMODE:
            self._refuse("overwrite" if flags & os.O_TRUNC else "reopen", errno.EPERM)
        return struct.pack("Q2I", os.open(path, flags & (os.O_ACCMODE | os.O_TRUNC)), 0, 0)

    def create(self, path, body):
        fd = os.open(file := child(path, body[16:]), os.O_RDWR | os.O_CREAT)
        return self._entry(file) + struct.pack("Q2I", fd, 0, 0)

    def read(self, path, body):
        fd, offset, size = struct.unpack_from("2QI", body)
        return os.pread(fd, size, offset)

    def write(self, path, body):
        fd, offset = struct.unpack_from("2Q", body)
        if offset != os.fstat(fd).st_size:
            self._refuse("reopen", errno.EINVAL)
        self._written[fd] = os.path.basename(path).decode()
        return struct.pack("2I", os.pwrite(fd, body[40:], offset), 0)

    def release(self, path, body):
        os.close(fd := struct.unpack_from("Q", body)[0])
        if name := self._written.pop(fd, None):
            print("uploaded", name, flush=True)

    def opendir(self, path, body):
        self._listings.append(os.listdir(path))
        return struct.pack("Q2I", len(self._listings) - 1, 0, 0)

    def readdir(self, path, body):
        listing, offset = struct.unpack_from("2Q", body)
        for name in self._listings[listing][offset : offset + 1]:
            return struct.pack("2Q2I", 1, offset + 1, len(name), 0) + name + bytes(-len(name) % 8)
        return b""

    def serve(self, device):
        while True:
            request = os.read(device, 1 << 18)
            _, code, unique, node = struct.unpack_from("2I2Q", request)
            if code in UNANSWERED:
                continue
            error, reply = errno.ENOSYS, b""
            if code in OPERATIONS:
                try:
                    error, reply = 0, getattr(self, OPERATIONS[code])(self._paths.get(node), request[40:]) or b""
                except OSError as failure:
                    error = failure.errno
            with contextlib.suppress(FileNotFoundError):  # the caller has been killed
                os.write(device, struct.pack("IiQ", 16 + len(reply), -error, unique) + reply)

    def _refuse(self, operation, code):
        if operation in self._limits:
            raise OSError(code, operation)

    def _entry(self, path):
        found = attributes(path)
        node = next((node for node, known in self._paths.items() if known == path), len(self._paths) + 1)
        self._paths[node] = path
        return struct.pack("Q", node) + bytes(32) + found


def child(folder, name):
    return os.path.join(folder, name.split(b"\0")[0])


def attributes(path):
    s = os.stat(path)
    return struct.pack("6Q10I", s.st_ino, s.st_size, 0, 0, 0, 0, 0, 0, 0, s.st_mode, 1, s.st_uid, s.st_gid, 0, 0, 0)


if __name__ == "__main__":
    kind, folder, mount_point = sys.argv[1:]
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}"
    if ctypes.CDLL(None, use_errno=True).mount(b"bucket", mount_point.encode(), b"fuse", 0, options.encode()):
        sys.exit(os.strerror(ctypes.get_errno()))
    print("mounted", flush=True)
    Bucket(folder.encode(), LIMITS[kind]).serve(device)
