"""The certificates of mutual TLS."""

import codecs
import os
import re

import grpc

File = str | os.PathLike[str]

# This ends the read of a wrong file, such as /dev/zero.
MAX_BYTES = 16 << 20
CERTIFICATE = ("whole certificates", "CERTIFICATE")
PRIVATE_KEY = ("unencrypted private key", "(?:RSA |EC )?PRIVATE KEY")


def credentials(
    ca: File | None, cert: File | None, key: File | None
) -> grpc.ChannelCredentials | None:
    if ca is None and cert is None and key is None:
        return None
    if ca is None or cert is None or key is None:
        raise ValueError("TLS needs all of ca, cert and key (WEFT_CA, WEFT_CERT and WEFT_KEY)")
    return grpc.ssl_channel_credentials(
        root_certificates=read_pem("ca", ca, *CERTIFICATE),
        certificate_chain=read_pem("cert", cert, *CERTIFICATE),
        private_key=read_pem("key", key, *PRIVATE_KEY),
    )


def read_pem(name: str, path: File, what: str, label: str) -> bytes:
    """The blocks with this label, without a byte-order mark, indentation or carriage returns."""
    if "-----BEGIN" in os.fspath(path):
        # It may be a private key, so it is not quoted.
        raise ValueError(f"{name} takes the path of a file, not what it holds")
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{name} {path}: the file is larger than 16 MiB")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    lines = data.decode("utf-16" if is_utf16 else "utf-8-sig", "replace").splitlines()
    text = "".join(line.strip() + "\n" for line in lines if line.strip())
    blocks = re.findall(f"-----BEGIN {label}-----\n[A-Za-z0-9+/=\n]+-----END {label}-----\n", text)
    if not blocks:
        raise ValueError(f"{name} {path}: it holds no {what} in PEM form")
    return "".join(blocks).encode()
