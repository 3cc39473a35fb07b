from mojax.engine.pages import PagePool, extend_keys


def keys_of(tokens, salt=""):
    keys = []
    extend_keys(keys, tokens, 2, salt)
    return keys


def cache(pool, tokens):
    keys = keys_of(tokens)
    pages = [pool.allocate() for _ in keys]
    for page, key in zip(pages, keys):
        pool.publish(page, 0, key)
    pool.release(pages)
    return pages


def test_a_key_stands_for_the_whole_prefix_and_only_full_pages_have_one():
    assert keys_of([1, 2, 3, 4, 5]) == keys_of([1, 2, 3, 4])
    assert keys_of([1, 2, 3, 4])[1] != keys_of([0, 2, 3, 4])[1]
    keys = keys_of([1, 2, 3])
    extend_keys(keys, [1, 2, 3, 4, 5, 6], 2, "")
    assert keys == keys_of([1, 2, 3, 4, 5, 6])


def test_no_key_is_shared_between_salts_or_groups():
    keys = [key for salt in ("", "a", "b", "\ud800") for key in keys_of([1, 2, 3, 4], salt)]
    assert len(set(keys)) == 8
    pool = PagePool(2)
    assert cache(pool, [1, 2]) == pool.match(0, keys[:1]) != pool.match(1, keys[:1])


def test_eviction_takes_blank_pages_then_the_end_of_the_least_recently_used():
    pool = PagePool(5)
    first, second = cache(pool, [1, 1, 1, 1]), cache(pool, [2, 2, 2, 2])
    pool.share(first)
    pool.release(first)
    assert pool.allocate() not in first + second
    assert pool.allocate() == second[1]
    assert pool.match(0, keys_of([2, 2, 2, 2])) == second[:1]
    assert pool.match(0, keys_of([1, 1, 1, 1, 3, 3])) == first


def test_a_shared_page_is_free_only_after_its_last_user():
    pool = PagePool(1)
    pages = cache(pool, [1, 2])
    pool.share(pages)
    pool.share(pages)
    pool.release(pages)
    assert (pool.num_free, pool.num_in_use(pages)) == (0, 1)
    pool.release(pages)
    assert (pool.num_free, pool.num_in_use(pages)) == (1, 0)


def test_a_second_copy_of_a_page_is_not_kept():
    pool = PagePool(2)
    first, second = cache(pool, [1, 2]), cache(pool, [1, 2])
    assert [pool.allocate()] == second
    assert pool.match(0, keys_of([1, 2])) == first
