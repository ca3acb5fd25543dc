"""Fills a cache and decodes, with the framework that the argument names. It runs in a new environment."""

import importlib
import importlib.util
import sys

import numpy as np

import attnkit
from attnkit import reference

framework = importlib.import_module(sys.argv[1])
assert attnkit.__file__.startswith(sys.prefix)
assert (importlib.util.find_spec("torch") is None) == (framework is np)

draw = np.random.default_rng(0).standard_normal
query, key, value = (framework.asarray(draw(s, np.float32)) for s in ((1, 8, 64), (20, 2, 64), (20, 2, 64)))
keys, values = framework.asarray(np.zeros((2, 4, 16, 2, 64), np.float32))
attnkit.write_kv_cache(key, value, keys, values, slots=framework.arange(20))
out = attnkit.paged_attention(query, keys, values, framework.asarray([[0, 1]]), framework.asarray([20]))

assert type(out) is type(query)
wanted = reference.attention(query[None], key[None], value[None])[0]
np.testing.assert_allclose(np.asarray(out), np.asarray(wanted), atol=1e-5)
