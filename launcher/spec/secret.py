"""The secret that checkpoints are encrypted with. A job holds only where to find it."""

import os
from pathlib import Path

from launcher.errors import RequestError
from launcher.spec.training import Checkpoint

MIN_BYTES, MAX_BYTES = 16, 4096


def read_secret(options: Checkpoint) -> bytes | None:
    if options.key_file:
        where = f"checkpoint.key_file: {options.key_file}"
        try:
            with Path(options.key_file).open("rb") as file:
                secret = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise RequestError(f"{where}: {error.strerror}. Make one with `openssl rand -hex 32`.") from None
    elif options.key_variable:
        where = "checkpoint.key_variable: the variable that it names"  # not shown: it may be the key by mistake
        secret = os.fsencode(os.environ.get(options.key_variable, ""))
    else:
        return None
    secret = secret.removeprefix(b"\xef\xbb\xbf").strip()
    if not MIN_BYTES <= len(secret) <= MAX_BYTES:
        raise RequestError(f"{where} must hold {MIN_BYTES} to {MAX_BYTES} bytes, as `openssl rand -hex 32` prints.")
    return secret
