"""The installed wheel against real daemons. tests/e2e/python.rs runs this, beside the certificates.

It enters a mount namespace with an empty /run, as user 1000, so the default sockets are its own.
"""

import codecs
import importlib.metadata
import importlib.resources
import os
import shutil
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path
from unittest import mock

import grpc
import weft
from weft import _server
from weft.v1 import connection_pb2, job_pb2, listener_pb2, node_pb2, node_pb2_grpc

PROGRAMS = Path(os.environ["PROGRAMS"])
OPERATOR = {"ca": "operator/ca.crt", "cert": "operator/tls.crt", "key": "operator/tls.key"}
SYSTEM = "unix:/run/weft/weftd.sock"
TIMEOUT = 60


def weftctl(*arguments: str) -> subprocess.CompletedProcess[str]:
    command = [str(PROGRAMS / "weftctl"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)


def describe(daemon: weft.Daemon) -> node_pb2.Node:
    with daemon:
        return daemon.node.GetNode(node_pb2.GetNodeRequest(), TIMEOUT).node


class Wheel(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory(dir="/run")))
        self.enterContext(mock.patch.dict(os.environ, XDG_RUNTIME_DIR=str(self.folder)))

    def start(self, name: str, *flags: str) -> subprocess.Popen[bytes]:
        log = self.folder / f"{name}.log"
        command = [str(PROGRAMS / "weftd"), f"--name={name}", "--http=off", *flags]
        with log.open("wb") as file:
            daemon = subprocess.Popen([*command, f"--state-dir={self.folder / name}"], stderr=file)
        self.addCleanup(daemon.wait)
        self.addCleanup(daemon.kill)
        deadline = time.monotonic() + TIMEOUT
        while "daemon.started" not in log.read_text():
            self.assertTrue(daemon.poll() is None and time.monotonic() < deadline, log.read_text())
            time.sleep(0.02)
        return daemon

    def assert_both_find(self, name: str) -> None:
        self.assertEqual(describe(weft.connect()).name, name)
        self.assertEqual(weftctl("status").stdout.split()[:2], ["Node", name])

    def test_it_explains_jobs_runs_the_doctor_and_opens_a_listener(self) -> None:
        process = self.start("own")
        daemon = self.enterContext(weft.connect())
        daemon.jobs.ListJobs(job_pb2.ListJobsRequest(ended=True), TIMEOUT)
        job = job_pb2.ExplainJobRequest(job=f"pid:{process.pid}")
        summary = daemon.jobs.ExplainJob(job, TIMEOUT).diagnosis.summary
        self.assertIn("no RDMA device", summary)

        examined = daemon.node.Diagnose(node_pb2.DiagnoseRequest(), TIMEOUT)
        self.assertIn("weftd", [check.subject for check in examined.passed])

        listener = listener_pb2.Listener(name="echo", address="127.0.0.1:0", echo=True)
        create = listener_pb2.CreateListenerRequest(listener=listener)
        address = daemon.listeners.CreateListener(create, TIMEOUT).listener.address
        request = connection_pb2.CreateConnectionRequest(address=address)
        connection = daemon.connections.CreateConnection(request, TIMEOUT).connection
        self.assertEqual(connection.state, connection_pb2.CONNECTION_STATE_ESTABLISHED)
        self.assertIn(address, weftctl("listener", "list").stdout)
        self.assertEqual(importlib.metadata.version("weft-api"), describe(daemon).version)

    def test_it_has_types_and_a_stub_for_every_service(self) -> None:
        package = importlib.resources.files(weft)
        self.assertTrue(Path(weft.__file__).is_relative_to(sys.prefix))
        self.assertTrue((package / "py.typed").is_file())
        self.start("own")
        stubs = {type(stub).__name__ for stub in vars(self.enterContext(weft.connect())).values()}
        services = set()
        for file in (package / "v1").iterdir():
            if file.name.endswith("_pb2.pyi"):
                module = importlib.import_module("weft.v1." + file.name.removesuffix(".pyi"))
                services |= {f"{name}Stub" for name in module.DESCRIPTOR.services_by_name}
        self.assertEqual(stubs - {"Channel"}, services)

    def test_it_finds_the_daemon_that_weftctl_finds(self) -> None:
        with self.assertRaisesRegex(weft.UnreachableError, f"{self.folder}.*; {SYSTEM}"):
            weft.connect()
        self.start("system", f"--grpc={SYSTEM}")
        self.assert_both_find("system")
        own = self.start("own")
        self.assert_both_find("own")

        odd = f"{self.folder}/100% odd?#.sock"
        self.start("odd", f"--grpc=unix:{odd}")
        with mock.patch.dict(os.environ, WEFT_SERVER=f"unix://{odd}", WEFT_CA="ignored"):
            self.assert_both_find("odd")
            self.assertEqual(describe(weft.connect(SYSTEM)).name, "system")
        with mock.patch("os.geteuid", return_value=1001):
            self.assertEqual(describe(weft.connect()).name, "system", "another user's socket")
        with mock.patch("os.geteuid", return_value=0):
            self.assertEqual([str(it) for it in _server.defaults()], [SYSTEM])
        with mock.patch.dict(os.environ, XDG_RUNTIME_DIR="relative"):
            self.assertEqual(str(_server.defaults()[0]), "unix:/tmp/weft-1000/weftd.sock")
        own.kill()
        own.wait()
        self.assert_both_find("system")

    def test_addresses_take_weftctls_forms(self) -> None:
        for text, meaning in [
            ("unix:w.sock", "unix:w.sock"),
            ("gpu001", "gpu001:7460"),
            ("192.0.2.1:80", "192.0.2.1:80"),
            (" gpu1:9\r", "gpu1:9"),
            ("::1", "[::1]:7460"),
            ("[::1]", "[::1]:7460"),
            ("[fe80::1%ib0]:9", "[fe80::1%ib0]:9"),
        ]:
            self.assertEqual(str(_server.parse(text)), meaning)
        for text in ["", "unix:", "/w", "http://a:1", ":1", "a:", "a:65536", "[a]", "[::1]9", "7"]:
            self.assertRaises(ValueError, _server.parse, text)
            self.assertEqual(weftctl("-s", text, "completions", "bash").returncode, 2, text)

    def test_tls_takes_weftctls_variables_and_files(self) -> None:
        files = {"cert_file": "tls.crt", "key_file": "tls.key", "client_ca_file": "ca.crt"}
        flags = [f"--set=grpc.tls.{key}={Path('node', it).resolve()}" for key, it in files.items()]
        flags += ["--set=access.view=cert:operator", f"--grpc={SYSTEM}", "--grpc=127.0.0.1:0"]
        self.start("secured", *flags)
        address = describe(weft.connect()).grpc_addresses[-1]

        saved = Path(shutil.copytree("operator", self.folder / "operator"))
        for file, mark, encoding in [
            (saved / "ca.crt", codecs.BOM_UTF16_LE, "utf-16-le"),
            (saved / "tls.key", codecs.BOM_UTF8, "utf-8"),
        ]:
            file.write_bytes(mark + file.read_text().replace("\n", "\r\n  ").encode(encoding))
        variables = {f"WEFT_{key.upper()}": f"{self.folder}/{it}" for key, it in OPERATOR.items()}
        with mock.patch.dict(os.environ, variables, WEFT_SERVER=address):
            with self.assertRaisesRegex(weft.UnreachableError, "(?i)hostname"):
                weft.connect()
            os.environ["WEFT_SERVER_NAME"] = "localhost"
            self.assert_both_find("secured")
            self.assertEqual(describe(weft.connect(server_name="::1")).name, "secured")
            with self.assertRaisesRegex(ValueError, "not the key of cert"):
                weft.connect(key="stranger/tls.key")
            with self.assertRaisesRegex(weft.UnreachableError, "CERTIFICATE_VERIFY_FAILED"):
                weft.connect(ca="stranger/ca.crt")
            with self.assertRaises(weft.UnreachableError):
                weft.connect(cert="stranger/tls.crt", key="stranger/tls.key")
            with self.assertRaisesRegex(ValueError, "no unencrypted private key"):
                weft.connect(key=OPERATOR["cert"])
            with self.assertRaisesRegex(ValueError, "^key takes the path of a file[^-]*$"):
                weft.connect(key=Path(OPERATOR["key"]).read_text())
        with self.assertRaisesRegex(ValueError, "needs all of"):
            weft.connect(address, ca=OPERATOR["ca"])
        self.assertRaises(weft.UnreachableError, weft.connect, address)

    def test_a_plain_channel_needs_an_authority_only_on_a_unix_socket(self) -> None:
        self.start("system", f"--grpc={SYSTEM}", "--grpc=127.0.0.1:0")
        tcp = describe(weft.connect()).grpc_addresses[-1]
        for target, option in [
            (SYSTEM, ("grpc.default_authority", "localhost")),
            (tcp, ("grpc.enable_http_proxy", 0)),
        ]:
            with grpc.insecure_channel(target, [option]) as channel:
                call = node_pb2_grpc.NodeServiceStub(channel).GetNode
                self.assertEqual(call(node_pb2.GetNodeRequest(), TIMEOUT).node.name, "system")


if __name__ == "__main__":
    if "IN_NAMESPACE" not in os.environ:
        os.environ["IN_NAMESPACE"] = "1"
        enter = 'mount -t tmpfs tmpfs /run && exec unshare --map-user=1000 --map-group=1000 "$@"'
        unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c", enter, "sh"]
        os.execvp("unshare", [*unshare, *sys.orig_argv])
    unittest.main()
