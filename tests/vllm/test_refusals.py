import pytest
from engines import engine, saved_tiny


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention_backend": "CPU_ATTN"}, "set to CPU_ATTN, but ATTNKIT_VLLM asks"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype not supported"),
    ],
)
def test_a_setting_that_we_cannot_honour_stops_the_start(tmp_path, options, message):
    saved_tiny(tmp_path, "llama")
    with pytest.raises(ValueError, match=message), engine(tmp_path, **options):
        pass
