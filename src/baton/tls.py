"""TLS for the HTTP port, and for the commands that connect to it."""

import ssl
from pathlib import Path
from typing import NoReturn

from baton.errors import SetupError


def server_context(certfile: str, keyfile: str | None, ciphers: str | None) -> ssl.SSLContext:
    """Without `keyfile`, the certificate's file holds the key too."""
    certificate = _readable("--ssl-certfile", certfile)
    key = _readable("--ssl-keyfile", keyfile) if keyfile else None
    key_name = f"--ssl-keyfile {keyfile}" if keyfile else f"--ssl-certfile {certfile}"
    # `load_cert_chain` does not say which of the two files is malformed, so try this one alone.
    _load_certificates(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), "--ssl-certfile", certificate)

    def refuse_password() -> NoReturn:  # or OpenSSL would prompt for one, in every frontend
        raise SetupError(
            f"the key in {key_name} is encrypted; decrypt it with `openssl pkey -in OLD -out NEW`"
        )

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, refuse_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            problem = f"the key in {key_name} is not that of the first certificate in {certfile}"
        elif error.reason in (None, "PEM_LIB"):
            problem = f"{key_name} holds no PEM private key" + "; give --ssl-keyfile" * (not key)
        else:
            problem = f"OpenSSL refuses --ssl-certfile {certfile} or its key: {error.reason}"
        raise SetupError(problem) from None
    try:
        if ciphers:
            context.set_ciphers(ciphers)
    except ssl.SSLError:
        raise SetupError(f"--ssl-ciphers {ciphers} selects no TLS 1.2 cipher") from None
    return context


def client_context(ca_file: str | None) -> ssl.SSLContext:
    """Verifies a server's certificate and name, against `ca_file` or else the system's store."""
    if not ca_file:
        return ssl.create_default_context()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    _load_certificates(context, "--ca-file", _readable("--ca-file", ca_file))
    return context


def describe_failure(error: BaseException) -> str:
    """Why a client's handshake failed, and what to do."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"its certificate is not trusted ({error.verify_message}); it must be valid for the "
            "host in the URL, and signed by a public authority or by one in --ca-file"
        )
    reason = getattr(error, "reason", None) or error
    return f"the TLS handshake failed ({reason}); if it has no --ssl-certfile, use http://"


def _readable(flag: str, name: str) -> Path:
    path = Path(name).expanduser()
    try:
        if path.exists() and not path.is_file():  # a pipe could be read only once
            raise SetupError(f"{flag} {name} is not a regular file")
        path.open("rb").close()
    except OSError as error:
        raise SetupError(f"cannot read {flag} {name}: {error.strerror}") from None
    return path


def _load_certificates(context: ssl.SSLContext, flag: str, path: Path) -> None:
    try:
        context.load_verify_locations(path)
    except ssl.SSLError:
        raise SetupError(f"{flag} {path} holds no valid PEM certificate") from None
