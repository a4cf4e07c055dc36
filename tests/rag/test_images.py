"""Models that see, against transformers; and images as people send them."""

import base64
import re
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageFile

from sapwood import RequestError, SamplingParams
from sapwood.images.pictures import ImageInput
from sapwood.images.square_tiles import Idefics3Layout
from sapwood.weights.hub import locate
from tests.support.fake import real_engine
from tests.support.http import call, wait_until
from tests.support.jobs import results
from tests.support.pictures import asking, data_url, encoded, noise, save_gemma, shape
from tests.support.runs import logprob_errors, open_llm
from tests.support.server import Running

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MARKER = "<start_of_image>"


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("gemma")), *save_gemma(folder)


def answer_errors(llm, model, processor, images, answer, num_scored):
    """Of the logprobs of a fixed answer's last tokens."""
    parts = [
        *({"type": "image", "image": x} for x in images),
        {"type": "text", "text": "What is it?"},
    ]
    messages = [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": [{"type": "text", "text": answer}]},
    ]
    inputs = processor(
        text=processor.apply_chat_template(messages),
        images=[images],
        return_tensors="pt",
        add_special_tokens=False,
    )
    with torch.no_grad():
        expected = model(**inputs).logits[0, -num_scored - 1 :].log_softmax(-1).numpy()
    params = SamplingParams(max_tokens=0, prompt_logprobs=2)
    [output] = llm.chat(messages, params, add_generation_prompt=False)
    assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
    return logprob_errors(output.prompt_logprobs[-num_scored:], expected)


def test_smolvlm_matches_transformers_and_says_what_it_sees():
    folder, one_tile = locate(SMOLVLM), {"size": {"longest_edge": 512}}
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil", **one_tile)
    params = SamplingParams(temperature=0, max_tokens=16)
    with open_llm(folder, mm_processor_kwargs=one_tile) as llm:
        errors = answer_errors(llm, model, processor, [shape()], "A red circle on a white page.", 9)
        replies = [
            llm.chat(asking("What colour and shape is this?", data_url(x)), params)[0]
            .outputs[0]
            .text
            for x in (shape(), shape("rectangle", "blue"))
        ]
    print(f"mean error {errors.mean():.5f}", replies)
    assert errors.mean() < 0.01
    assert {"red", "circle"} <= set(re.findall(r"\w+", replies[0].lower()))
    assert "square" in replies[1].lower()


@pytest.mark.parametrize("size", [(700, 300), (333, 1001), (20, 20), (2500, 30)])
def test_idefics3_cuts_the_tiles_that_transformers_cuts(size):
    own = {"size": {"longest_edge": 1024}}
    processor = transformers.AutoProcessor.from_pretrained(locate(SMOLVLM), backend="pil", **own)
    expected = processor(text="<image>", images=[image := noise(0, size)], return_tensors="np")
    layout = Idefics3Layout(own, {}, filler="<image>", token_size=64, tile_size=512)
    tiles = np.stack(list(layout.tiles(image))).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(tiles, expected["pixel_values"][0], atol=1e-5)
    assert layout.text(size) == processor.decode(expected["input_ids"][0])


@pytest.mark.parametrize("options", [{"max_num_batched_tokens": 7}, {"backend": "triton"}], ids=str)
@pytest.mark.sweep(2)
def test_gemma_matches_transformers(gemma, options):
    folder, model, processor = gemma
    with open_llm(folder, **options) as llm:
        images = [noise(1), noise(2)][: 1 if options.get("backend") == "triton" else 2]
        errors = answer_errors(llm, model, processor, images, "the lazy dog", 6)
    assert errors.max() < 0.01


def test_the_cache_knows_images_by_their_content_and_changes_no_bit(gemma):
    prompts = [(f"the {MARKER} fox {x}", [noise(seed)]) for seed in (1, 2, 1) for x in "ab"]
    params = SamplingParams(temperature=0, max_tokens=9, logprobs=2)
    alone = real_engine(gemma[0], enable_prefix_caching=False, speculative_config="off")
    busy = real_engine(gemma[0], always_drafts=True, max_num_batched_tokens=9, max_total_tokens=96)
    vision, tiles = busy.input_processor.vision, []
    encode, vision._encode = vision._encode, lambda tile: tiles.append(tile) or encode(tile)
    for text, images in prompts:
        alone.run(text, params, images=images)
        busy.add(text, params, images=images)
    busy.finish()
    assert results(busy) == results(alone)
    assert results(busy)[0] != results(busy)[2]
    assert len(tiles) == 2

    first, same, other = (busy.run(f"{MARKER} dog", 1, images=[noise(x)]) for x in (3, 3, 4))
    assert first.num_cached_tokens < 4 > other.num_cached_tokens
    assert same.num_cached_tokens > 16


def test_a_hit_that_a_window_cuts_back_into_an_image_changes_no_bit(gemma):
    params, num_inside = SamplingParams(temperature=0, max_tokens=3, logprobs=2), 0
    plain, cached = (real_engine(gemma[0], enable_prefix_caching=x) for x in (False, True))
    for length in range(108, 128, 4):  # The checkpoint 128 tokens before the end moves through it.
        for ending in ("Z" * length, "Z" * 40 + "Q"):
            for engine in (plain, cached):
                text = f"{'Q' * (50 + length)}{MARKER}{ending}"
                sequence = engine.add(text, params, images=[noise(1)], cache_salt=str(length))
                engine.finish()
            [span] = sequence.prompt.image_spans
            num_inside += span.start < sequence.admission.num_cached_tokens < span.end
    assert results(cached) == results(plain)
    assert num_inside > 0


def test_all_dialects_take_the_same_images(gemma):
    urls, common = [data_url(noise(1)), data_url(noise(2))], {"model": "m", "temperature": 0}
    with Running(gemma[0]) as server:
        chat = server.client.chat.completions.create(
            messages=asking("hi", *urls), max_tokens=8, **common
        )
        parts = [{"type": "input_image", "image_url": url} for url in urls]
        given = [{"role": "user", "content": [*parts, {"type": "input_text", "text": "hi"}]}]
        response = server.client.responses.create(input=given, max_output_tokens=8, **common)
        sources = (
            {"type": "base64", "media_type": "image/png", "data": x.split(",")[1]} for x in urls
        )
        blocks = [{"type": "image", "source": source} for source in sources]
        given = [{"role": "user", "content": [*blocks, {"type": "text", "text": "hi"}]}]
        message = server.anthropic.messages.create(
            model="m", messages=given, max_tokens=8, extra_body=common
        )
        options = {"num_predict": 8, "temperature": 0}
        ask = {"prompt": "hi", "images": [x.split(",")[1] for x in urls], "options": options}
        generated = call(server.port, "/api/generate", ask | {"stream": False})[1]
        count = server.anthropic.messages.count_tokens(model="m", messages=given).input_tokens
        explained = call(server.port, "/cache/explain", {"messages": asking("ho", *urls)})[1]
        typed, plain = (
            call(server.port, "/tokenize", {"messages": asking(text, urls[0])})[1]["tokens"]
            for text in (f"{MARKER}<image_soft_token><end_of_image>", "hi")
        )
        control_ids = server.service.models.tokenizer.control_ids
        body = {"messages": asking(MARKER, urls[0]), "max_tokens": 1}
        assert call(server.port, "/v1/chat/completions", body)[0] == 200
    assert chat.choices[0].message.content == response.output_text == message.content[0].text
    assert chat.usage.prompt_tokens == response.usage.input_tokens == count > 32
    assert (generated["response"], generated["prompt_eval_count"]) == (response.output_text, count)
    assert message.usage.cache_read_input_tokens == count - 1
    assert 32 < explained["cached_tokens"]["device"] < count
    assert [i for i in typed if i in control_ids] == [i for i in plain if i in control_ids]


def test_text_does_not_queue_behind_images(gemma):
    with Running(gemma[0]) as server, ThreadPoolExecutor(50) as pool:
        body = {"messages": asking("hi", data_url(noise())), "max_tokens": 1}
        with server.engine.input_processor.vision._encoding:
            replies = [
                pool.submit(call, server.port, "/v1/chat/completions", body) for _ in range(50)
            ]
            wait_until(lambda: server.service.queue_limit.num_inside == 50)
            assert call(server.port, "/v1/completions", {"prompt": "a"})[0] == 200
        assert {reply.result()[0] for reply in replies} == {200}


def test_ordinary_photos():
    upright = shape(size=(300, 200))
    upright.paste("blue", (0, 0, 60, 60))
    (exif := Image.Exif())[0x0112] = 6
    clear = upright.convert("RGBA")
    clear.paste((0, 0, 0, 0), (240, 0, 300, 200))
    grey = upright.convert("L")
    for url, expected in [
        (data_url(upright.rotate(90, expand=True), "JPEG", exif=exif), upright),
        (data_url(upright.convert("CMYK"), "JPEG"), upright),
        (data_url(upright, "WEBP"), upright),
        (data_url(upright, "GIF"), upright),
        (data_url(clear), upright),
        (data_url(grey), grey),
        (data_url(Image.fromarray(np.asarray(grey, np.uint16) * 257)), grey),
    ]:
        picture = ImageInput(url, ())
        assert picture.size == upright.size
        assert np.abs(np.float32(picture.rgb()) - np.float32(expected.convert("RGB"))).mean() < 2


def claiming(width, height):
    """A PNG whose header has this size."""
    data, head = encoded(noise()), b"IHDR" + struct.pack(">II", width, height)
    head += data[24:29]
    return data[:12] + head + struct.pack(">I", zlib.crc32(head)) + data[33:]


def test_bad_images_are_refused_before_they_are_decoded(monkeypatch):
    with pytest.raises(RequestError, match="is broken"):
        ImageInput(data_url(encoded(noise())[:200]), ()).rgb()
    cases = [
        (data_url(b"plain text"), "is broken, or is not one of"),
        (data_url(noise(), "TIFF"), "is not one of"),
        (data_url(claiming(9000, 9000)), "9000 by 9000 pixels; the limit"),
        (data_url(claiming(10**6, 1)), "65,535 on a side"),
        (data_url(claiming(10**5, 10**5)), "more pixels than the limit"),
        ("data:;base64," + base64.b64encode(bytes(12_000_003)).decode(), "bytes; the limit"),
        ("data:image/png,abc", "not in base64"),
        ("file:///a.png", "must be a data URL"),
    ]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    for url, cause in cases:
        with pytest.raises(RequestError, match=cause):
            ImageInput(url, ())


def test_only_named_hosts_are_fetched_from():
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            # The same server, by a name that is not allowed.
            target = {"/near": "/image", "/far": f"http://localhost:{port}/image"}.get(self.path)
            self.send_response(302 if target else 200)
            self.send_header("Location", target or "")
            self.end_headers()
            self.wfile.write(encoded(noise()))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        base = f"http://127.0.0.1:{(port := host.server_port)}"
        assert ImageInput(f"{base}/near", ["127.0.0.1"]).size == noise().size
        for path, allowed in (("/image", []), ("/far", ["127.0.0.1"])):
            with pytest.raises(RequestError, match="--allowed-media-domains does not name"):
                ImageInput(base + path, allowed)
        host.shutdown()
    assert asked == ["/near", "/image", "/far"]
