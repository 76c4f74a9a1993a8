"""Runs this environment's uv with pip's package index settings, which uv does not read itself."""

import ast
import os
import subprocess
import sys

UV_VARIABLES = {
    "index-url": "UV_DEFAULT_INDEX",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
    "keyring-provider": "UV_KEYRING_PROVIDER",
}
LIST_SEPARATORS = {"extra-index-url": " ", "find-links": ",", "trusted-host": " "}
# The sections that apply to `pip install`, in ascending precedence.
PIP_SECTIONS = ("global", "install", ":env:")


def read_pip_settings() -> dict[str, str]:
    """Return the options that `pip install` takes from configuration files and `PIP_*`."""
    output = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    entries = [line.split("=", 1) for line in output.splitlines()]
    return {
        key.removeprefix(f"{section}."): ast.literal_eval(value)
        for section in PIP_SECTIONS
        for key, value in entries
        if key.startswith(f"{section}.") and ast.literal_eval(value)
    }


def build_uv_environment(settings: dict[str, str]) -> dict[str, str]:
    """Translate pip's `settings` to uv's environment variables."""
    # Like pip, compare the versions on all indexes, and trust the system's certificates.
    environment = {"UV_INDEX_STRATEGY": "unsafe-best-match", "UV_SYSTEM_CERTS": "1"}
    for key in settings.keys() & UV_VARIABLES.keys():
        value = settings[key]
        if key in LIST_SEPARATORS:
            value = LIST_SEPARATORS[key].join(value.split())
        environment[UV_VARIABLES[key]] = value
    if timeout := settings.get("default-timeout", settings.get("timeout")):
        environment["UV_HTTP_TIMEOUT"] = str(round(float(timeout)))
    return environment


if __name__ == "__main__":
    pip_settings = read_pip_settings()
    arguments = sys.argv[1:]
    if pip_settings.get("no-index", "").lower() in {"1", "on", "t", "true", "y", "yes"}:
        arguments.append("--no-index")
    uv_settings = {name: value for name, value in os.environ.items() if name.startswith("UV_")}
    os.execve(
        sys.executable,
        [sys.executable, "-m", "uv", *arguments],
        os.environ | build_uv_environment(pip_settings) | uv_settings,
    )
