import pytest

from tests.support.local_api import HI

HEADER = "X-Ignored-Fields"


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/chat/completions", {"messages": HI, "max_tokens": 1}, 200),
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 1, "stream": True}, 200),
        ("/v1/completions", {"prompt": [10**9]}, 400),
        ("/tokenize", {"prompt": "Hi"}, 200),
        ("/detokenize", {"tokens": [10**9]}, 400),
    ],
)
def test_a_reply_names_the_unknown_fields_of_its_own_request(api, path, body, status):
    reply = api.post(path, body | {"max_tokns": 3, "a\r\nb": 1})
    assert (reply.status_code, reply.headers[HEADER]) == (status, "max_tokns, a%0D%0Ab")
    assert HEADER not in api.post(path, body).headers
