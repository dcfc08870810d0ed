"""Against aiosmtpd on loopback, with a certificate made for the test."""

import contextlib
import email
import email.policy
import socket
import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from test_external_runs import package, project  # noqa: F401

import visionmill as vm
from visionmill.training import MailSettings, send_mail

HOST, PASSWORD = "127.0.0.1", "dummy-password"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Requiring AUTH")


@pytest.fixture
def tls(tmp_path, monkeypatch):
    key, now, pem = (
        ec.generate_private_key(ec.SECP256R1()),
        datetime.now(UTC),
        serialization.Encoding.PEM,
    )
    name, day = x509.Name.from_rfc4514_string("CN=test"), timedelta(1)
    made = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    made = made.add_extension(
        x509.SubjectAlternativeName([x509.IPAddress(ip_address(HOST))]), False
    )
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (file := tmp_path / "tls.pem").write_bytes(
        made.sign(key, hashes.SHA256()).public_bytes(pem) + secret
    )
    monkeypatch.setenv("SSL_CERT_FILE", str(file))
    monkeypatch.setenv("VISIONMILL_SMTP_PASSWORD", PASSWORD)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(file)
    return context


class Inbox:
    def __init__(self):
        self.mails, self.passwords = [], []

    async def handle_DATA(self, server, session, envelope):
        mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
        self.mails.append((envelope.rcpt_tos, mail))
        return "250 OK"

    def check(self, server, session, envelope, mechanism, login):
        self.passwords.append(given := login.password.decode())
        refusal = None if given == PASSWORD else f"535 {given} is wrong"
        return AuthResult(success=not refusal, handled=False, message=refusal)


@contextlib.contextmanager
def serving(**options):
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    inbox = Inbox()
    options |= {"authenticator": inbox.check, "auth_require_tls": False, "ready_timeout": 60}
    server = Controller(inbox, HOST, port, server_hostname="test", **options)
    server.start()
    try:
        yield port, inbox
    finally:
        server.stop()


@pytest.mark.parametrize(
    ("security", "option"), [("starttls", "tls_context"), ("ssl", "ssl_context")]
)
def test_a_login_goes_only_to_a_trusted_server(tls, security, option, monkeypatch, caplog):
    with serving(**{option: tls}) as (port, inbox):
        settings = MailSettings(HOST, "a@x.test, b@x.test", security=security, port=port, user="me")
        assert send_mail(settings, "Fertig ✓", "mAP 0.8\n.\nÄ")
        monkeypatch.setenv("VISIONMILL_SMTP_PASSWORD", "dummy-other")
        assert not send_mail(settings, "x")
        inbox.passwords.clear()
        monkeypatch.delenv("SSL_CERT_FILE")
        assert not send_mail(settings, "x") and not inbox.passwords
    [(to, mail)] = inbox.mails
    assert (to, mail["Subject"]) == (["a@x.test", "b@x.test"], "Fertig ✓")
    assert mail.get_content().splitlines() == ["mAP 0.8", ".", "Ä"]
    ours = "".join(each.getMessage() for each in caplog.records if each.name == "visionmill")
    assert "login was refused" in ours and "certificate verify failed" in ours
    assert "dummy" not in ours + repr(settings)


def test_a_server_without_starttls_gets_no_password(tls, caplog):
    with serving() as (port, inbox):
        assert not send_mail(MailSettings(HOST, "a@x.test", port=port, user="me"), "x")
    assert not inbox.passwords and "STARTTLS" in caplog.text


def test_text_adds_no_header():
    subjects = ["a\r\nBcc: c@x.test", "=?utf-8?q?a=0D=0ABcc:_c@x.test?=", "a\u2028Bcc: \udcff"]
    with serving() as (port, inbox):
        settings = MailSettings(HOST, ["a@x.test"], security="none", port=port)
        assert all(send_mail(settings, each, "Bcc: c@x.test\udcff") for each in subjects)
    assert [(to, mail["Bcc"]) for to, mail in inbox.mails] == [(["a@x.test"], None)] * 3
    for wrong in (
        {"to": "a@x.test\nBcc: c@x.test"},
        {"sender": "a@x.test>\r\nDATA"},
        {"security": "none", "user": "me"},
    ):
        with pytest.raises(vm.UsageError):
            MailSettings(**{"host": HOST, "to": "a@x.test"} | wrong)


def test_a_run_mails_how_it_ended_and_outlives_its_server(project, capfd):  # noqa: F811
    with serving() as (port, inbox):
        mail = {"host": HOST, "port": port, "security": "none", "to": "a@x.test"}
        project.write(mail=mail, export=None).train()
        with pytest.raises(vm.VisionmillError):
            project.write(["status=4"], mail=mail).train()
    (_, finished), (_, failed) = inbox.mails
    assert "Training finished" in finished["Subject"] and "Step 100" in finished.get_content()
    assert "Training failed" in failed["Subject"] and "status 4" in failed.get_content()
    assert project.write(mail=mail, export=None).train().steps == 100
    assert "The mail was not sent" in capfd.readouterr().err
