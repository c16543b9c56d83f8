"""Images made without a registry."""

import subprocess
from pathlib import Path

from driving import require


def debian(folder, *packages):
    """A root file system of this machine's Debian release."""
    require("mmdebstrap")
    suite = subprocess.check_output(["sh", "-c", ". /etc/os-release; echo $VERSION_CODENAME"], text=True).strip()
    subprocess.run(
        ["mmdebstrap", "--quiet", "--variant=apt", f"--include={','.join(packages)}", suite, folder], check=True
    )
    for device in Path(folder, "dev").iterdir():
        if device.is_char_device() and not device.is_symlink():
            device.unlink()  # runtimes bring their own, and a build in a user namespace cannot copy them
    return Path(folder)


def as_tar(folder):
    subprocess.run(["tar", "-C", folder, "-cf", f"{folder}.tar", "."], check=True)
    return Path(f"{folder}.tar")
