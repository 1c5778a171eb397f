"""Passwords and TLS, on the MySQL and Flight SQL ports."""

import sqlite3
import ssl
from contextlib import closing

import mysql.connector
import pytest

from harness import flight
from harness.mysql import make_certificates
from harness.server import Server
from samples import error_number

METHODS = ["mysql_native_password", "caching_sha2_password"]


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    make_certificates(folder, "openssl")
    return folder


def restart_with(server, **tls):
    server.config = "[tls]\n" + "\n".join(f"{key} = {value}" for key, value in tls.items())
    server.restart()


def cipher(client):
    return client("SHOW STATUS LIKE 'Ssl_cipher'")[0][1]


@pytest.mark.parametrize("method", METHODS)
def test_each_method_checks_the_password(server, sql, cli, oracle, method):
    assert oracle(auth_plugin=method).is_connected()
    assert error_number(server.connect, password="unasked") == 1045
    with pytest.raises(mysql.connector.Error, match="1045"):
        oracle(password="unasked", auth_plugin=method)
    sql("SET PASSWORD = 'sésame'")
    server.restart()
    for wrong in [{}, {"password": "wrong"}, {"user": "nobody", "password": "sésame".encode()}]:
        assert error_number(server.connect, **wrong) == 1045
    for wrong in ["", "wrong"]:
        with pytest.raises(mysql.connector.Error, match="1045"):
            oracle(password=wrong, auth_plugin=method)
    assert server.client(password="sésame".encode()).value("SELECT 1") == 1
    assert cli("-psésame", f"--default-auth={method}", "-e", "SELECT 1").stdout == "1\n"
    connection = oracle(password="sésame", auth_plugin=method)
    assert connection._authenticator._auth_strategy.name == method
    connection.cmd_change_user("root", "sésame")
    assert connection.is_connected()
    assert "sésame" not in server.log()


def test_a_password_with_only_the_older_hash_still_logs_in(server, sql, oracle):
    sql("SET PASSWORD = 'sesame'")
    server.stop()
    with closing(sqlite3.connect(server.data_dir / "metadata.db")) as metadata, metadata:
        edit = "UPDATE records SET body = json_remove(body, '$.sha2_password') WHERE kind = 'user'"
        assert metadata.execute(edit).rowcount == 1
    server.start()
    connection = oracle(password="sesame", auth_plugin="caching_sha2_password")
    assert connection._authenticator._auth_strategy.name == "mysql_native_password"


def test_loopback_offers_no_tls_by_default(sql):
    assert (cipher(sql), sql.value("SELECT @@have_ssl")) == ("", "DISABLED")


def test_clients_verify_the_configured_certificate(server, keys, cli, oracle):
    restart_with(server, certificate=f"'{keys}/server.pem'", key=f"'{keys}/server.key'")
    authority = str(keys / "authority.pem")
    sql = server.client(ssl_ca=authority, ssl_verify_cert=True, ssl_verify_identity=True)
    assert (cipher(sql), sql.value("SELECT @@have_ssl")) == (sql.connection._sock.cipher()[0], "YES")
    assert sql.value(f"SELECT '{'x' * 3_000_000}' AS long_text") == "x" * 3_000_000
    assert cipher(server.client(ssl_disabled=True)) == ""
    assert "TLSv1" in cli(f"--ssl-ca={authority}", "-e", "SHOW STATUS LIKE 'Ssl_version'").stdout
    assert oracle(ssl_ca=authority, ssl_verify_cert=True, tls_versions=["TLSv1.2"]).is_connected()
    trusted = {"adbc.flight.sql.client_option.tls_root_certs": (keys / "authority.pem").read_text()}
    with flight.connect(server, "grpc+tls", **trusted) as connection, connection.cursor() as cursor:
        assert cursor.execute("SELECT 7").fetchall() == [(7,)]


def test_required_tls_refuses_plain_clients_and_signs_its_own_certificate(server):
    restart_with(server, required="true")
    assert error_number(server.connect, ssl_disabled=True) == 3159
    assert error_number(server.connect, ssl=ssl.create_default_context()) == 2003
    assert cipher(server.client()) != ""
    with pytest.raises(Exception, match=r"(?i)unavailable"):
        flight.connect(server)
    flight.connect(server, "grpc+tls", **{"adbc.flight.sql.client_option.tls_skip_verify": "true"}).close()


@pytest.mark.parametrize(
    ("certificate", "key", "message"),
    [
        ("server.pem", None, "give both"),
        ("absent.pem", "server.key", "absent.pem"),
        ("server.pem", "server.pem", "no private key"),
        ("server.pem", "authority.key", "certificate with its key"),
    ],
)
def test_unusable_keys_stop_the_start(binary, tmp_path, keys, certificate, key, message):
    config = f"[tls]\ncertificate = '{keys / certificate}'\n" + (f"key = '{keys / key}'" if key else "")
    with pytest.raises(RuntimeError, match=message):
        Server(binary, tmp_path, config).start()
