"""Running a script where Ray can reach nothing but loopback, and can leave no process behind.

python sealed.py SCRIPT [ARGUMENT...]
"""

import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_UNSHARE = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
_UNSHARE += ["--map-root-user"] * (sys.platform == "linux" and os.getuid() != 0)


def can_seal():
    has_tool = shutil.which("unshare")
    return has_tool and not subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode


def is_sealed():
    return os.environ.get("SEALED_HOME") == str(Path.home())


def run_sealed(*arguments, **options):
    # Not under pytest's folder: a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "HOME": home,
            "SEALED_HOME": home,
            "RAY_TMPDIR": home,
            "RAY_raylet_start_wait_time_s": "120",  # the machine may be busy
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        own = {name: text for name, text in os.environ.items() if not name.startswith("RAY_")}
        command = [*_UNSHARE, sys.executable, __file__, "--inside", *map(str, arguments)]
        return subprocess.run(command, env=own | variables, **options)


def _be_the_first_process(arguments):
    import fcntl  # Windows has none, and must get as far as skipping

    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    script = os.posix_spawn(sys.executable, [sys.executable, *arguments], os.environ)
    while (ended := os.wait())[0] != script:  # orphans come to us
        pass
    return os.waitstatus_to_exitcode(ended[1])


if __name__ == "__main__":
    if sys.argv[1] == "--inside":
        sys.exit(_be_the_first_process(sys.argv[2:]))
    sys.exit(run_sealed(*sys.argv[1:]).returncode)
