"""AES-256-GCM for a checkpoint's tensors."""

import hashlib
import os
from dataclasses import dataclass
from typing import Any

from launcher.errors import RequestError

NAME = "aes-256-gcm, scrypt"
NONCE_BYTES, TAG_BYTES = 12, 16


@dataclass(frozen=True, repr=False)
class Cipher:
    """A file is a nonce, the ciphertext and the tag. Its name is authenticated with it, so files cannot be swapped."""

    key: bytes
    salt: bytes

    @classmethod
    def derive(cls, secret: bytes, salt: bytes | None = None) -> "Cipher":
        salt = salt or os.urandom(16)
        return cls(hashlib.scrypt(secret, salt=salt, n=2**14, r=8, p=1, dklen=32), salt)

    def _gcm(self, nonce: bytes) -> Any:
        try:
            from cryptography.hazmat.primitives import ciphers
        except ImportError:
            raise RequestError("Encrypted checkpoints need the extra `encryption`, which is cryptography.") from None
        # Not the AESGCM class, which stops at 2 GB.
        return ciphers.Cipher(ciphers.algorithms.AES(self.key), ciphers.modes.GCM(nonce))

    def encrypt(self, content: bytes, name: str) -> bytes:
        nonce = os.urandom(NONCE_BYTES)
        sealing = self._gcm(nonce).encryptor()
        sealing.authenticate_additional_data(name.encode())
        return b"".join([nonce, sealing.update(content), sealing.finalize(), sealing.tag])

    def decrypt(self, content: bytes, name: str) -> bytes | None:
        """None if the key is wrong."""
        opening = self._gcm(content[:NONCE_BYTES]).decryptor()
        from cryptography.exceptions import InvalidTag

        opening.authenticate_additional_data(name.encode())
        plain = opening.update(memoryview(content)[NONCE_BYTES:-TAG_BYTES])
        try:
            opening.finalize_with_tag(content[-TAG_BYTES:])
        except InvalidTag:
            return None
        return plain
