"""An image has one deadline, a request's images have one budget, and metadata costs nothing."""

import socket
import struct
import threading
import time
import tracemalloc
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from PIL import Image, ImageOps

from sapwood import RequestError
from sapwood.images import pictures, sources
from sapwood.images.pictures import ImageInput
from tests.support.pictures import data_url, encoded, noise

HOSTS = ["127.0.0.1"]
OK = b"HTTP/1.1 200 OK\r\n"


@contextmanager
def host(first, drip=b"", delay_s=0.0):
    """Answers with `first`, and then sends `drip` until its client leaves."""

    def answer():
        with suppress(OSError):
            while True:
                with bound.accept()[0] as client, suppress(OSError):
                    client.recv(1 << 16)
                    time.sleep(delay_s)
                    client.sendall(first)
                    while drip:
                        client.sendall(drip)
                        time.sleep(0.02)

    with socket.create_server(("127.0.0.1", 0)) as bound:
        (thread := threading.Thread(target=answer, daemon=True)).start()
        yield f"http://127.0.0.1:{bound.getsockname()[1]}/"
        bound.shutdown(socket.SHUT_RDWR)
        thread.join(5)
        assert not thread.is_alive(), "the fetch still holds its connection"


@pytest.mark.parametrize(
    "behaviour",
    [
        pytest.param((OK + b"A: ", b"a"), id="headers"),
        pytest.param((OK + b"\r\n", b"a"), id="body"),
        pytest.param((b"", b"HTTP/1.1 100 Continue\r\n\r\n"), id="interim replies"),
        pytest.param((OK + b"Transfer-Encoding: chunked\r\n\r\n1;", b"a"), id="chunk extension"),
        pytest.param((b"HTTP/1.1 302 Found\r\nLocation: /\r\n\r\n", b"", 0.15), id="redirects"),
    ],
)
def test_a_slow_host_meets_one_deadline(monkeypatch, behaviour):
    monkeypatch.setattr(sources, "FETCH_S", 0.3)
    with host(*behaviour) as url, pytest.raises(RequestError, match="took too long"):
        ImageInput(url, HOSTS)


def test_looking_up_a_name_is_within_the_deadline(monkeypatch):
    monkeypatch.setattr(sources, "FETCH_S", 0.1)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: time.sleep(1) or [])
    began = time.monotonic()
    with pytest.raises(RequestError, match="took too long"):
        ImageInput("http://127.0.0.1/", HOSTS)
    assert time.monotonic() - began < 0.9


@pytest.mark.parametrize(
    ("name", "limit", "cause"),
    [
        ("TOTAL_FETCH_S", 0.5, "took too long"),
        ("MAX_TOTAL_BYTES", 30_000, "together"),
        ("MAX_TOTAL_PIXELS", 10_000, "together"),
    ],
)
def test_a_requests_images_share_a_budget(monkeypatch, name, limit, cause):
    monkeypatch.setattr(sources, name, limit)
    with host(OK + b"\r\n" + encoded(noise()), delay_s=0.1) as url:
        ImageInput(url, HOSTS, budget := sources.ImageBudget())
        with pytest.raises(RequestError, match=cause):
            [ImageInput(url, HOSTS, budget) for _ in range(6)]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_whose_tags_all_point_at_the_same_bytes_is_not_multiplied(kind):
    tags = b"".join(struct.pack("<HHII", 1000 + i, 7, 60_000, 8) for i in range(5000))
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 5000) + tags + bytes(100)
    url = data_url(noise(), kind, exif=exif)
    tracemalloc.start()
    try:
        assert ImageInput(url, ()).rgb().size == noise().size
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_every_orientation_is_turned_as_pillow_turns_it(kind, tmp_path):
    digests = set()
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x0112] = orientation
        (path := tmp_path / "image").write_bytes(encoded(noise(), kind, exif=exif))
        with Image.open(path) as image:
            expected = ImageOps.exif_transpose(image)
        ours = ImageInput(data_url(path.read_bytes()), ())
        assert ours.size == expected.size
        assert np.array_equal(ours.rgb(), expected)
        digests.add(ours.digest())
    assert len(digests) == 8


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "L"])
def test_strips_give_the_same_pixels_as_the_whole(monkeypatch, mode):
    monkeypatch.setattr(pictures, "STRIP_PIXELS", 1000)
    (image := noise()).putalpha(noise(1).convert("L"))
    image = image.convert(mode)
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    assert np.array_equal(ImageInput(data_url(image), ()).rgb(), expected.convert("RGB"))


def test_jpegs_of_endless_segments_or_scans_are_refused():
    data = encoded(noise(), "JPEG", progressive=True)
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    for changed, cause in (
        (data[:2] + b"\xff\xfe\0\2" * 2000 + data[2:], "segments"),
        (data[:-2] + last_scan * 300 + data[-2:], "scans"),
    ):
        with pytest.raises(RequestError, match=cause):
            ImageInput(data_url(changed), ())
