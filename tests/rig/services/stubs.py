"""Stand-ins for glance, with one image, and neutron, with nothing at all."""

import hashlib
from typing import Any

# No operating system: a server waits in its BIOS.
DISK = bytes(1 << 20)
IMAGE_ID = '11111111-1111-4111-8111-111111111111'
IMAGE = {
    'id': IMAGE_ID,
    'name': 'blank',
    'status': 'active',
    'visibility': 'public',
    'owner': 'admin',
    'disk_format': 'raw',
    'container_format': 'bare',
    'size': len(DISK),
    'checksum': hashlib.md5(DISK).hexdigest(),
    'min_ram': 0,
    'min_disk': 0,
    'tags': [],
    'created_at': '2020-01-01T00:00:00Z',
    'updated_at': '2020-01-01T00:00:00Z',
}


def answer(origin: str, path: str) -> bytes | dict[str, Any]:
    """Return the body for a GET under /image or /network."""
    service, *rest = path.strip('/').split('/')
    if not rest:
        version = 'v2' if service == 'image' else 'v2.0'
        link = {'rel': 'self', 'href': f'{origin}/{service}/{version}/'}
        return {
            'versions': [{'id': 'v2.0', 'status': 'CURRENT', 'links': [link]}]
        }
    if service == 'network':
        return {rest[-1].replace('-', '_'): []}
    if rest[-1] == 'file':
        return DISK
    if 'schemas' in rest:
        return {
            'name': 'image',
            'properties': {key: {} for key in IMAGE},
            'additionalProperties': {'type': 'string'},
        }
    return {**IMAGE, 'hw_video_model': 'none'}
