"""Real nginx on deploy/nginx.conf, of which only the addresses are replaced."""

import contextlib
from collections import defaultdict

from tests.support import needs, processes

FRAME = """
daemon off; master_process off; pid nginx.pid;
events {}
http {
    log_format calls "$http_x_call|$upstream_addr";
    access_log calls.log calls;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    include lockgate.conf;
}
"""


@contextlib.contextmanager
def balancing(folder, port, addresses):
    config = (needs.ROOT / "deploy" / "nginx.conf").read_text()
    replaced = {f"lockgate{n}:8765": address for n, address in enumerate(addresses, 1)}
    for old, new in (replaced | {"listen 8080": f"listen 127.0.0.1:{port}"}).items():
        assert config.count(old) == 1
        config = config.replace(old, new)
    (folder / "lockgate.conf").write_text(config)
    (folder / "nginx.conf").write_text(FRAME)
    nginx = needs.program("nginx", "/usr/sbin")
    with processes.listening([nginx, "-p", folder, "-c", "nginx.conf", "-e", "error.log"], port):
        yield


def holders(folder):
    """By X-Call header: the replica that each request ended up with, in the order they ended."""
    found = defaultdict(list)
    for line in (folder / "calls.log").read_text().splitlines():
        call, _, tried = line.partition("|")
        found[call].append(tried.split(", ")[-1])
    return found
