from layerserve.utils.cache import BoundedDict


def test_bounded_dict_over_capacity_evicts_oldest_entry():
    cache = BoundedDict(2)
    cache["a"] = 1
    cache["b"] = 2
    cache["a"] = 3
    assert dict(cache) == {"a": 3, "b": 2}
    cache.setdefault("c", 4)
    assert dict(cache) == {"b": 2, "c": 4}
