"""Runs a command beside a name server and a web server, in a namespace that has no route out.

The name server listens on loopback, as systemd's does, and resolv.conf is a link into /run.
Usage: unshare -Urnm python outside.py COMMAND...
"""

import http.server
import socket
import struct
import subprocess
import sys
import threading

ADDRESS = "192.0.2.1"
SET_UP = f"""
ip link set lo up
ip address add {ADDRESS}/32 dev lo
mount -t tmpfs tmpfs /run
mkdir /run/etc /run/resolve
echo nameserver 127.0.0.53 > /run/resolve/stub.conf
mount --rbind /etc /run/etc
mount -t tmpfs tmpfs /etc
for name in alternatives ssl; do mkdir /etc/$name; mount --bind /run/etc/$name /etc/$name; done
cp /run/etc/passwd /run/etc/group /run/etc/ld.so.cache /etc
touch /etc/hosts /etc/nsswitch.conf
ln -s ../run/resolve/stub.conf /etc/resolv.conf
"""


class Model(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"pretrained")


def answer_names(server):
    while True:
        query, client = server.recvfrom(512)
        question = query[12 : query.index(0, 12) + 5]
        is_known = question == b"\6models\4test\0\0\1\0\1"
        answer = struct.pack(">HHHIH", 0xC00C, 1, 1, 60, 4) + socket.inet_aton(ADDRESS)
        header = query[:2] + struct.pack(">5H", 0x8180, 1, is_known, 0, 0)
        server.sendto(header + question + (answer if is_known else b""), client)


assert [name for _, name in socket.if_nameindex() if name.startswith("e")] == []
subprocess.run(["sh", "-ec", SET_UP], check=True)
names = socket.socket(type=socket.SOCK_DGRAM)
names.bind(("127.0.0.53", 53))
web = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Model, bind_and_activate=False)
web.socket = socket.create_server((ADDRESS, 8000))
threading.Thread(target=answer_names, args=(names,), daemon=True).start()
threading.Thread(target=web.serve_forever, daemon=True).start()
sys.exit(subprocess.call(sys.argv[1:]))
