"""Generates temporary TLS and node keys. docs/deployment.md covers production keys."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)


def write_certificate(certificate_path: Path, private_key_path: Path, address: str) -> None:
    """Write a self-signed one-day certificate for loopback and the IP `address`, and its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=localhost")
    addresses = map(ip_address, {"127.0.0.1", address})
    hosts = [x509.DNSName("localhost"), *map(x509.IPAddress, addresses)]
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now, now + timedelta(days=1)
    ).add_extension(x509.SubjectAlternativeName(hosts), critical=False)
    certificate_path.write_bytes(builder.sign(key, SHA256()).public_bytes(Encoding.PEM))
    private_key_path.write_bytes(
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )


def write_node_key(private_key_path: Path, public_key_path: Path) -> None:
    """Write an ECDSA P-384 key pair in the format of `ssh-keygen -t ecdsa -b 384`."""
    key = ec.generate_private_key(ec.SECP384R1())
    private_key_path.write_bytes(
        key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
    )
    public_key_path.write_bytes(
        key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    )
