"""A secret is found in whatever form it was sent, or quoted back."""

import base64
import html
import json
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolq_config.masking import secrets_of
from toolq_config.server_settings import ServerSettings
from toolq_core.text import Masker

ESCAPES = [
    str,
    quote,
    quote_plus,
    lambda text: quote(quote(text, safe=""), safe=""),
    lambda text: "".join(each if each.isalnum() else quote(each, safe="").lower() for each in text),
    lambda text: json.dumps(text)[1:-1].replace("/", "\\/").replace("&", "\\u0026"),
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    html.escape,
]


@given(st.text("aZ9+/= %&\"'\\<é😀", max_size=12), st.sampled_from(ESCAPES))
def test_a_secret_is_masked_however_it_is_escaped(middle, escape):
    secret = f"sk{middle}k"
    assert Masker([secret])(f"[{escape(secret)}]") == "[***]"


def basic(login):
    return base64.b64encode(login.encode()).decode()


@pytest.mark.parametrize(
    ("settings", "quoted"),
    [
        ({"url": "https://h/mcp?api_key=a%2Bb%3D%3D"}, "a%2Bb%3D%3D"),
        ({"url": "https://h/mcp?api_key=a%2Bb%3D%3D"}, "a+b=="),
        ({"url": "https://h/mcp?api_key=a+b=="}, "a b=="),
        ({"url": "https://ann:p%40ss@h/mcp"}, basic("ann:p@ss")),
        ({"url": "https://a-long-token@h/mcp"}, "a-long-token"),
        ({"url": "https://h", "proxy": "http://ann:hunter2@proxy"}, basic("ann:hunter2")),
        ({"url": "https://h", "headers": {"Cookie": "sid=0123456789; theme=dark"}}, "0123456789"),
        (
            {"url": "https://h", "oauth": {"issuer": "https://i", "clientId": "c", "clientSecret": "a+b/"}},
            basic("c:a%2Bb%2F"),
        ),
        ({"command": "bridge", "args": ["https://h/mcp?token=a%2Bb%3D"]}, "a%2bb%3d"),
        ({"command": "bridge", "args": ["--header", "Authorization: Bearer abc123"]}, "abc123"),
        ({"command": "bridge", "args": ["--header=X-API-Key: abc123"]}, "abc123"),
        ({"command": "bridge", "args": ["--config", '{"depth":1,"apiKey":"abc123"}']}, "abc123"),
        ({"url": "https://h/s/abcdef0123456789abcdef/mcp"}, "abcdef0123456789abcdef"),
    ],
)
def test_each_form_of_a_setting_is_a_secret(settings, quoted):
    assert Masker(secrets_of(ServerSettings.model_validate(settings), {}))(f"got {quoted}.") == "got ***."


def test_harmless_values_stay():
    settings = ServerSettings.model_validate({"url": "https://ann:hunter2@h/mcp?v=1", "headers": {"Cookie": "t=dark"}})
    assert Masker(secrets_of(settings, {}))("ann likes 1 dark theme") == "ann likes 1 dark theme"


@given(st.text(st.sampled_from('ab"\\/é <'), min_size=4, max_size=8).map(lambda text: f"k{text}y"))
def test_a_secret_is_masked_in_json_even_where_a_text_is_json_itself(secret):
    document = json.dumps({"plain": secret, "text": json.dumps({"key": secret}), secret: 1})
    masked = json.loads(Masker([secret]).in_json(document.encode()))
    assert masked == {"plain": "***", "text": '{"key": "***"}', "***": 1}


def test_masking_json_leaves_numbers_and_pictures_as_they_are():
    rest = b'"exact":1.10000000000000000001,"data":"' + b"AAAApass" * 40 + b'"}'
    masked = Masker(["pass", "4711"]).in_json(b'{"word":"pass","pin":4711,' + rest)
    assert masked == b'{"word":"***","pin":"***",' + rest
