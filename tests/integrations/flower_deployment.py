"""A SuperLink and its SuperNodes on loopback, each a process of its own."""

import datetime
import ipaddress
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from integrations.processes import Process, free_ports, is_listening

QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


def write_certificates(folder):
    """Write ca.crt, and link.crt and link-tls.key for this machine's loopback address."""
    authority, link = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(1)
    hosts = [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName("localhost")]
    signs_certificates = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
    for name, key, extensions in [
        ("ca", authority, [x509.BasicConstraints(True, None), signs_certificates]),
        ("link", link, [x509.SubjectAlternativeName(hosts)]),
    ]:
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={each}") for each in ("ca", name))
        draft = x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        for extension in [
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()),
        ]:
            draft = draft.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        certificate = draft.sign(authority, hashes.SHA256())
        (folder / f"{name}.crt").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    (folder / "link-tls.key").write_bytes(
        link.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
    )


class Network(NamedTuple):
    """Where the SuperLink listens, and the prefixes that start a command on either side."""

    host: str = "127.0.0.1"
    at_link: tuple[str, ...] = ()
    at_nodes: tuple[str, ...] = ()


LOOPBACK = Network()


class Deployment:
    def __init__(self, folder, stack, node_configs, *, tls, network=LOOPBACK):
        """`node_configs` has each SuperNode's --node-config, by any name."""
        self.folder, self._stack, self._network = folder, stack, network
        port, *node_ports = free_ports(1 + len(node_configs))
        address = f"{network.host}:{port}"
        serving = trusting = ["--insecure"]
        if tls:
            write_certificates(folder)
            trusting = ["--root-certificates", folder / "ca.crt"]
            serving = ["--ssl-ca-certfile", folder / "ca.crt"]
            serving += ["--ssl-certfile", folder / "link.crt"]
            serving += ["--ssl-keyfile", folder / "link-tls.key"]
        listen = ["--host", network.host, "--port", port]
        link = self._start("link", [*network.at_link, "flower-superlink", *serving, *listen])
        link.wait_until(lambda: is_listening(network.host, port, network.at_link))
        (folder / "cli").mkdir()
        (folder / "cli/config.toml").write_text(
            f'[superlink]\ndefault = "test"\n[superlink.test]\naddress = "{address}"\n'
            + (f'root-certificates = "{folder}/ca.crt"\n' if tls else "insecure = true\n")
        )
        self.nodes = {}
        for (name, config), node_port in zip(node_configs.items(), node_ports, strict=True):
            command = [*network.at_nodes, "flower-supernode", *trusting, "--superlink", address]
            command += ["--host", "127.0.0.1", "--port", node_port, "--node-config", config]
            self.nodes[name] = self._start(f"node-{name}", command)

    def run(self, app, config):
        """`flwr run` exits with 0 even if the app fails, so check what the run has made."""
        command = [*self._network.at_link, "flwr", "run", app, "--stream", "-c", config]
        return self._start("cli", command)

    def messages_to(self, name):
        return self.nodes[name].output.count("Receiving: ")

    def _start(self, name, command):
        variables = {"FLWR_HOME": str(self.folder / name), "SECAGG_TEST_HOST": self._network.host}
        log = self.folder / f"{name}.log"
        return self._stack.enter_context(Process(command, log=log, **variables, **QUIET))
