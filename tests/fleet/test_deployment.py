"""What can be checked of deploy/ and docs/deploy.md without Docker."""

import json
import re
import subprocess
import sys

import psycopg
import yaml

from lockgate.config import files
from tests.support.needs import ROOT
from tests.support.stores import only_postgres

DEPLOY = ROOT / "deploy"


def instruction(name):
    """The words of the Dockerfile's ENTRYPOINT or CMD, or of its health check."""
    text = (DEPLOY / "Dockerfile").read_text()
    return json.loads(re.search(rf"^{name} (\[.*\])$", text, re.MULTILINE)[1])


def test_the_files_agree():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    config = files.load(DEPLOY / "config" / "lockgate.toml")
    replicas = re.findall(r"server (\w+):8765", (DEPLOY / "nginx.conf").read_text())
    assert replicas == services["nginx"]["depends_on"] == [*config.settings.gateway.allowed_hosts]
    for name in replicas:
        assert int(services[name]["stop_grace_period"][:-1]) > config.limits.drain_seconds
    assert f"client_max_body_size {config.limits.request_bytes >> 20}m" in (
        (DEPLOY / "nginx.conf").read_text()
    )


@only_postgres
def test_the_shipped_config_serves_and_passes_the_health_check(project, store_url):
    project.write((DEPLOY / "config" / "lockgate.toml").read_text())
    project.variables["DATABASE_URL"] = store_url
    _, *options = ("127.0.0.1" if word == "0.0.0.0" else word for word in instruction("CMD"))
    with project.serve(*options) as served:
        check = instruction("    CMD")[2].replace("8765", served.base.rpartition(":")[2])
        subprocess.run([sys.executable, "-c", check], check=True)


@only_postgres
def test_a_backup_is_restored(project, store_url, cluster):
    project.write(store=store_url)
    project.cli("secret", "set", "kept", stdin="value").ok()
    dump = cluster.run("pg_dump", "-Fc", store_url)
    project.cli("secret", "set", "later", stdin="value").ok()
    with psycopg.connect(store_url) as database:
        database.execute("CREATE TABLE of_a_later_version (n INTEGER)")
    manual = (ROOT / "docs" / "deploy.md").read_text("utf-8")
    options = re.search(r"pg_restore -U lockgate -d postgres (.*) <", manual)[1].split()
    restore = ("pg_restore", "-d", cluster.url("postgres"), *options)
    cluster.run(*restore, stdin=dump)
    with psycopg.connect(store_url) as database:
        assert database.execute("SELECT to_regclass('of_a_later_version')").fetchone() == (None,)
    # And as on a new machine.
    cluster.run("dropdb", "--maintenance-db", cluster.url("postgres"), store_url.rpartition("/")[2])
    cluster.run(*restore, stdin=dump)
    project.cli("secret", "rotate-key", "--revoke").ok()
    assert project.cli("secret", "list", "--json").json == [{"name": "kept"}]
    assert project.cli("log", "--verify", "--json").ok().json["records"] == 2
