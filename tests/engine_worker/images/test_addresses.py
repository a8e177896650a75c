"""The guard as a pure function: nothing here is connected to."""

import pytest

from engine_worker.images.addresses import may_connect
from engine_worker.images.settings import ImageSettings

INTERNAL = """0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 100.100.100.200 127.0.0.1 127.255.255.254 168.63.129.16
169.254.169.254 172.16.0.1 172.31.255.255 192.0.0.192 192.0.2.1 192.168.1.1 198.18.0.1 224.0.0.1
240.0.0.1 255.255.255.255"""
INTERNAL_V6 = ":: ::1 ::8.8.8.8 fe80::1 fe80::1%eth0 fec0::1 fd00:ec2::254 ff0e::1 2001:db8::1 2001::1 2002:7f00:1::"
PUBLIC = "1.1.1.1 172.32.0.1 100.128.0.1 223.255.255.1"


def spellings(addresses):
    return [prefix + address for address in addresses.split() for prefix in ("", "::ffff:", "64:ff9b::")]


def test_only_public_addresses_pass():
    internal = [*spellings(INTERNAL), *INTERNAL_V6.split(), "64:ff9b:1::1"]
    assert [address for address in internal if may_connect(address, [])] == []
    assert [address for address in [*spellings(PUBLIC), "2606:4700::1111"] if not may_connect(address, [])] == []


def test_an_operator_allows_just_what_they_name():
    allowed = ImageSettings(allowed_image_networks=["10.1.2.3/16", "127.0.0.1", "fd00::/64"]).allowed_image_networks
    assert all(may_connect(address, allowed) for address in [*spellings("10.1.9.9 127.0.0.1 1.1.1.1"), "fd00::5"])
    assert not any(may_connect(address, allowed) for address in [*spellings("10.2.0.1 127.0.0.2"), "::1"])
    with pytest.raises(ValueError, match="does not appear to be an IPv4 or IPv6 network"):
        ImageSettings(allowed_image_networks=["localhost"])
