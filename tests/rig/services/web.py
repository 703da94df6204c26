"""Serve nova-api, or placement and the stubs, on loopback.

Usage: web.py nova|placement PORT, in the directory of the config files.
"""

from collections.abc import Iterable
import json
import os
import socketserver
import sys
from wsgiref import simple_server
from wsgiref import util
from wsgiref.types import StartResponse
from wsgiref.types import WSGIApplication
from wsgiref.types import WSGIEnvironment

import stubs


class Server(socketserver.ThreadingMixIn, simple_server.WSGIServer):
    daemon_threads = True


def nova_api() -> WSGIApplication:
    os.environ['OS_NOVA_CONFIG_DIR'] = os.getcwd()
    from nova.wsgi import osapi_compute

    application: WSGIApplication = osapi_compute.application
    return application


def placement_and_stubs() -> WSGIApplication:
    os.environ['OS_PLACEMENT_CONFIG_DIR'] = os.getcwd()
    from placement import wsgi

    placement: WSGIApplication = wsgi.init_application()

    def application(
        environ: WSGIEnvironment, start_response: StartResponse
    ) -> Iterable[bytes]:
        path = environ['PATH_INFO']
        if path.startswith('/placement'):
            util.shift_path_info(environ)
            # What keystone gives nova's user. The reshaper needs "service".
            environ.setdefault('HTTP_X_ROLES', 'admin,service')
            return placement(environ, start_response)
        body = stubs.answer(f'http://{environ["HTTP_HOST"]}', path)
        kind = 'application/octet-stream'
        if not isinstance(body, bytes):
            kind, body = 'application/json', json.dumps(body).encode()
        start_response(
            '200 OK',
            [('Content-Type', kind), ('Content-Length', str(len(body)))],
        )
        return [body]

    return application


def main() -> None:
    name, port = sys.argv[1:]
    del sys.argv[1:]  # Both applications parse the command line.
    application = nova_api() if name == 'nova' else placement_and_stubs()
    simple_server.make_server(
        '127.0.0.1', int(port), application, Server
    ).serve_forever()


if __name__ == '__main__':
    main()
