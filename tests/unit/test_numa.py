"""On a virtual machine with two memory nodes, pages land where they were planned.

The machine boots Debian's kernel, and sees this one's files, read-only.
"""

import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.builds import ROOT

INIT = """#!/busybox sh
/busybox mkdir /host
for module in {modules}; do /busybox insmod /$module; done
/busybox mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
for pair in proc:proc sysfs:sys devtmpfs:dev cgroup2:sys/fs/cgroup tmpfs:var/tmp; do
    /busybox mount -t ${{pair%:*}} none /host/${{pair#*:}}
done
/busybox chroot /host {python} -B {program}
/busybox poweroff -f
"""


def initramfs(folder, release):
    command = [
        "modprobe",
        "-S",
        release,
        "--show-depends",
        "-a",
        "virtio_pci",
        "9pnet_virtio",
        "9p",
    ]
    lines = map(str.split, subprocess.check_output(command, text=True).splitlines())
    modules = dict.fromkeys(Path(words[1]) for words in lines if words[0] == "insmod")
    for path in (*modules, shutil.which("busybox")):
        shutil.copy(path, folder)
    names, program = " ".join(m.name for m in modules), ROOT / "tests/unit/numa_guest.py"
    (folder / "init").write_text(INIT.format(modules=names, python=sys.executable, program=program))
    (folder / "init").chmod(0o755)
    listing = "\n".join(path.name for path in folder.iterdir()).encode()
    archive = subprocess.check_output(["cpio", "-oH", "newc"], input=listing, cwd=folder)
    (folder / "initramfs").write_bytes(archive)
    return folder / "initramfs"


@pytest.mark.full
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the guest runs this host's x86 Python")
def test_pages_land_on_the_nodes_of_the_threads_that_read_them(tmp_path):
    kernel = max(Path("/boot").glob("vmlinuz-*"))
    command = "qemu-system-x86_64 -cpu max -smp 2,sockets=2 -m 3G -nographic -no-reboot -nic none"
    # With more virtual CPUs than real ones, the guest's kernel can spin for ever as it boots.
    for node in range(2):
        command += f" -object memory-backend-ram,id=m{node},size=1536M"
        command += f" -numa node,nodeid={node},cpus={node},memdev=m{node}"
    command += (
        " -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"
    )
    files = "-kernel", kernel, "-initrd", initramfs(tmp_path, kernel.name.removeprefix("vmlinuz-"))
    options = "console=ttyS0 quiet panic=-1 numa_balancing=disable mitigations=off"
    console = subprocess.check_output(
        [*command.split(), *files, "-append", options],
        stdin=subprocess.DEVNULL,
        text=True,
        timeout=1200,
    )
    assert "RESULT" in console, console
    found = json.loads(console.partition("RESULT")[2].splitlines()[0])
    pinned = "6 threads on CPUs 0-1, each pinned to its node (3 on node 0, 3 on node 1)"
    assert found["layout"] == pinned
    assert found["large"] == [[0, 4096], [1, 4096]]
    assert found["small"] == [[0, 128], [1, 128]]
    assert found["experts"] == [[0, 32], [1, 32]] * 3
    assert found["kv"] == [[0, 16], [1, 16]] * 64
    assert len(found["not spread"]) == 1
    assert found["second of two ranks"] == "1 thread on CPU 1, not pinned"
    memory, small, slow_paths = found["confined"]
    assert 0.4 < memory / found["memory"] < 0.6
    assert small == [[1, 256]]
    assert any("NUMA node 0 may not use their own memory" in message for message in slow_paths)
