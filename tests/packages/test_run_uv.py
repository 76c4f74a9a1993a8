import runpy
from pathlib import Path

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts/run_uv.py"))


def test_uv_environment_follows_pip_precedence(monkeypatch):
    pip_output = r""":env:.index-url='https://environment.invalid/simple?key=1'
download.cert='other.pem'
global.cert='global.pem'
global.extra-index-url='\nfile:///a\nfile:///b'
global.find-links='/a /b'
global.index-url='https://file.invalid/simple'
global.timeout='1.5'
install.timeout='60.0'
"""
    monkeypatch.setattr("subprocess.check_output", lambda *_, **__: pip_output)
    environment = SCRIPT["build_uv_environment"](SCRIPT["read_pip_settings"]())
    expected = {
        "UV_DEFAULT_INDEX": "https://environment.invalid/simple?key=1",
        "SSL_CERT_FILE": "global.pem",
        "UV_EXTRA_INDEX_URL": "file:///a file:///b",
        "UV_FIND_LINKS": "/a,/b",
        "UV_HTTP_TIMEOUT": "60",
    }
    assert environment.items() >= expected.items()
