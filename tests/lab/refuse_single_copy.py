"""Runs a command under a seccomp filter that refuses process_vm_readv, as Docker's did: errno|kill COMMAND..."""

import ctypes
import errno
import os
import sys

ALLOW = 0x7FFF0000
ACTIONS = {"errno": 0x00050000 | errno.EPERM, "kill": 0x80000000}

seccomp = ctypes.CDLL("libseccomp.so.2")
seccomp.seccomp_init.restype = ctypes.c_void_p
context = ctypes.c_void_p(seccomp.seccomp_init(ctypes.c_uint32(ALLOW)))
for call in (b"process_vm_readv", b"process_vm_writev"):
    number = seccomp.seccomp_syscall_resolve_name(call)
    assert seccomp.seccomp_rule_add(context, ctypes.c_uint32(ACTIONS[sys.argv[1]]), number, 0) == 0
assert seccomp.seccomp_load(context) == 0
os.execvp(sys.argv[2], sys.argv[2:])
