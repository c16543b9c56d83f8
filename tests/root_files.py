"""Root file systems for container images, made without a registry."""

import subprocess
from pathlib import Path

from driving import require


def debian_release():
    return subprocess.check_output(["sh", "-c", ". /etc/os-release; echo $VERSION_CODENAME"], text=True).strip()


def debian(folder, *packages):
    """Install this machine's Debian release and `packages` into the folder, and return it."""
    require("mmdebstrap")
    subprocess.run(
        ["mmdebstrap", "--quiet", "--variant=apt", f"--include={','.join(packages)}", debian_release(), folder],
        check=True,
    )
    for device in Path(folder, "dev").iterdir():
        if device.is_char_device() and not device.is_symlink():
            device.unlink()  # Runtimes bring their own devices, and a build in a user namespace cannot copy these.
    Path(folder, "root").chmod(0o755)  # The tests mount their Python in the image, and it may lie in root's home.
    return Path(folder)


def as_tar(folder):
    subprocess.run(["tar", "-C", folder, "-cf", f"{folder}.tar", "."], check=True)
    return Path(f"{folder}.tar")
