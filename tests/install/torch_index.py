"""A proxy on loopback that stands in for PyTorch's index, whatever host it is asked for."""

import io
import re
import ssl
import subprocess
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.masters.lessons import REPOSITORY

PINNED = re.search(r"(?m)^torch==(\S+)", (REPOSITORY / "constraints.txt").read_text())[1]


def wheel(name, version, *needs):
    """The file name and the bytes of an empty package."""
    info, content = f"{name}-{version}.dist-info", io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        metadata += "".join(f"Requires-Dist: {need}\n" for need in needs)
        archive.writestr(f"{info}/METADATA", metadata)
        tags = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        archive.writestr(f"{info}/WHEEL", tags)
        archive.writestr(f"{info}/RECORD", "")
    return f"{name}-{version}-py3-none-any.whl", content.getvalue()


def certify(host, folder):
    """A server's context for that host, signed by the authority in the folder."""
    subject = ["-subj", f"/CN={host}", "-addext", f"subjectAltName=DNS:{host}"]
    signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    _new_certificate(folder, "host", *subject, *signed)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "host.pem", folder / "host.key")
    return context


def _new_certificate(folder, name, *options):
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    files = ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
    command = ["openssl", "req", "-x509", *key, *files, *options]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


@contextmanager
def torch_index(folder, behaviour):
    """The variables that send HTTPS to it, and the list of what it was asked.

    `behaviour` is "serves", "refuses", or "silent" as behind a firewall that drops packets.
    """
    asked, over, signing = [], threading.Event(), threading.Lock()
    name, content = wheel("torch", f"{PINNED}+cpu")
    _new_certificate(folder, "ca", "-subj", "/CN=Test authority")

    class Handler(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            asked.append(self.path)
            if behaviour == "silent":
                over.wait()
            elif behaviour == "refuses":
                self.send_error(403)
            else:
                with signing:
                    context = certify(self.path.partition(":")[0], folder)
                self.send_response(200)
                self.end_headers()
                with context.wrap_socket(self.connection, server_side=True) as inner:
                    Handler(inner, self.client_address, self.server)

        def do_GET(self):
            asked.append(self.path)
            is_wheel = self.path.endswith(".whl")
            body = content if is_wheel else f'<a href="{name}">{name}</a>'.encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/zip" if is_wheel else "text/html")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Connection", "close")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        proxy = f"http://127.0.0.1:{server.server_port}"
        variables = dict.fromkeys(["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"], proxy)
        variables |= {"NO_PROXY": "", "no_proxy": "", "SSL_CERT_FILE": str(folder / "ca.pem")}
        try:
            yield variables, asked
        finally:
            over.set()
            server.shutdown()
