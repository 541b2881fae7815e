"""Runs a command in a network of its own that has only loopback, because torchrun listens on every interface.

usage: loopback.py COMMAND...
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys

NEW_NETWORK, NEW_USER, SET_FLAGS, UP = 0x40000000, 0x10000000, 0x8914, 0x1

if __name__ == "__main__":
    if ctypes.CDLL(None).unshare(NEW_NETWORK | (NEW_USER if os.geteuid() else 0)):
        sys.exit("this system allows no network namespace")
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    os.execvp(sys.argv[1], sys.argv[1:])
