"""Images made without a registry."""

import subprocess
from pathlib import Path

from driving import require


def debian(folder, *packages):
    """A root file system of this machine's Debian release, and the same as a tar file."""
    require("mmdebstrap")
    suite = subprocess.check_output(["sh", "-c", ". /etc/os-release; echo $VERSION_CODENAME"], text=True).strip()
    subprocess.run(
        ["mmdebstrap", "--quiet", "--variant=apt", f"--include={','.join(packages)}", suite, folder], check=True
    )
    return Path(folder)


def as_tar(folder):
    subprocess.run(["tar", "-C", folder, "-cf", f"{folder}.tar", "."], check=True)
    return Path(f"{folder}.tar")
