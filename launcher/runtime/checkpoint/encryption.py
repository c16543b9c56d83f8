"""Encrypting a checkpoint's tensor files with AES-256-GCM."""

import hashlib
import os
from dataclasses import dataclass
from typing import Any

from launcher.errors import RequestError

SCHEME = "aes-256-gcm, scrypt"
NONCE_BYTES, TAG_BYTES = 12, 16


@dataclass(frozen=True, repr=False)
class Cipher:
    """Encrypts and decrypts files. An encrypted file consists of a nonce, the ciphertext and the authentication tag.

    The file's name is authenticated with its content, so one file cannot be passed off under another's name.
    """

    key: bytes
    salt: bytes

    @classmethod
    def derive(cls, secret: bytes, salt: bytes | None = None) -> "Cipher":
        """Derive the key from `secret` with scrypt. To decrypt, pass the stored `salt`. Otherwise a new one is made."""
        salt = salt or os.urandom(16)
        return cls(hashlib.scrypt(secret, salt=salt, n=2**14, r=8, p=1, dklen=32), salt)

    def _aes_gcm(self, nonce: bytes) -> Any:
        try:
            from cryptography.hazmat.primitives import ciphers
        except ImportError:
            raise RequestError("Encrypted checkpoints need cryptography. Install the extra `encryption`.") from None
        # The simpler AESGCM class cannot encrypt more than 2 GB.
        return ciphers.Cipher(ciphers.algorithms.AES(self.key), ciphers.modes.GCM(nonce))

    def encrypt(self, content: bytes, name: str) -> bytes:
        nonce = os.urandom(NONCE_BYTES)
        encryptor = self._aes_gcm(nonce).encryptor()
        encryptor.authenticate_additional_data(name.encode())
        return b"".join([nonce, encryptor.update(content), encryptor.finalize(), encryptor.tag])

    def decrypt(self, content: bytes, name: str) -> bytes | None:
        """Return the plaintext of the file called `name`, or None if the key is wrong or the file was altered."""
        decryptor = self._aes_gcm(content[:NONCE_BYTES]).decryptor()
        from cryptography.exceptions import InvalidTag

        decryptor.authenticate_additional_data(name.encode())
        plaintext = decryptor.update(memoryview(content)[NONCE_BYTES:-TAG_BYTES])
        try:
            decryptor.finalize_with_tag(content[-TAG_BYTES:])
        except InvalidTag:
            return None
        return plaintext
