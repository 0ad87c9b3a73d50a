import re

import pytest

from lockgate.protocol import lazy


def test_a_lazy_regex_is_compiled_on_first_use_with_its_flags():
    broken = lazy.regex("(")
    with pytest.raises(re.error):
        broken.search("")
    words = lazy.regex(rb"[a-z]+", re.IGNORECASE)
    assert words.findall(b"One TWO") == words.findall(b"One, TWO.") == [b"One", b"TWO"]
    assert words.pattern == rb"[a-z]+"
