import gc
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from filelock import FileLock

from engine_worker.compiler.cache import DAY_S, CacheKey, cached_file
from engine_worker.config import EngineConfig
from tests.support import engines, tiny


class Builder:
    def __init__(self):
        self.calls = 0

    def __call__(self, path):
        self.calls += 1
        path.write_text("half")
        time.sleep(0.05)
        path.write_text("whole")


def test_callers_that_start_together_build_once(tmp_path):
    build = Builder()
    with ThreadPoolExecutor(4) as pool:
        contents = list(
            pool.map(lambda _: cached_file(tmp_path, "a.bin", CacheKey("key"), build).path.read_text(), range(4))
        )
    assert (contents, build.calls) == (["whole"] * 4, 1)
    cached_file(tmp_path, "a.bin", CacheKey("another key"), build)
    assert build.calls == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_text("wholE"),
        lambda path: path.write_text(""),
        lambda path: path.unlink(),
        lambda path: path.with_name("checksum").unlink(),
        lambda path: path.with_name("checksum").write_bytes(b"\xff"),
    ],
)
def test_a_damaged_entry_is_rebuilt(tmp_path, damage):
    build = Builder()
    damage(cached_file(tmp_path, "a.bin", CacheKey("key"), build).path)
    assert (cached_file(tmp_path, "a.bin", CacheKey("key"), build).path.read_text(), build.calls) == ("whole", 2)


def test_a_failed_build_leaves_no_file(tmp_path):
    def fail(path):
        path.write_text("half")
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        cached_file(tmp_path, "a.bin", CacheKey("key"), fail)
    assert not list(tmp_path.rglob("a.bin"))


def test_a_build_evicts_what_has_long_been_unused(tmp_path):
    def entry(key, days_unused, code=None):
        path = cached_file(tmp_path, "a.bin", CacheKey(key), Builder()).path
        if code:
            path.with_name("used").write_text(code)
        ages[path] = time.time() - days_unused * DAY_S
        return path

    ages = {}
    kept = [entry("recent", 29), entry("running", 0.9, "other"), entry("locked", 99), entry("used again", 99)]
    evicted = [entry("old", 31), entry("outdated", 1.1, "other")]
    for path, age in ages.items():
        for file in path.parent.iterdir():
            os.utime(file, (age, age))
    cached_file(tmp_path, "a.bin", CacheKey("used again"), Builder())
    with FileLock(kept[2].with_name("lock")):
        cached_file(tmp_path, "a.bin", CacheKey("new"), Builder())
    assert [path.exists() for path in kept + evicted] == [True] * 4 + [False] * 2
    assert cached_file(tmp_path, "a.bin", CacheKey("old"), Builder()).path.read_text() == "whole"


def test_an_engine_starts_from_a_warm_cache_on_a_read_only_file_system(tiny_model):
    def read_only(*command):
        script = 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && ! touch "$0/file" && exec "$@"'
        cache = EngineConfig(model=str(tiny_model)).cache_root
        return subprocess.run(["unshare", "-rm", "sh", "-c", script, cache, *command], capture_output=True, text=True)

    expected = engines.generate_one(engines.create(tiny_model), [1, 2]).tokens
    if read_only("true").returncode:
        pytest.skip("this user cannot mount")
    code = f"from tests.support.engines import *; print(generate_one(create({str(tiny_model)!r}), [1, 2]).tokens)"
    result = read_only(sys.executable, "-c", code)
    assert result.stdout == f"{expected}\n", result.stderr


def test_changed_weights_are_converted_again(tmp_path):
    def negate_the_head(weights):
        weights["lm_head.weight"] *= -1

    before = engines.generate_one(engines.create(tiny.write_checkpoint(tmp_path)), [1, 2])
    after = engines.generate_one(engines.create(tiny.write_checkpoint(tmp_path, negate_the_head)), [1, 2])
    assert before.tokens[0] != after.tokens[0]


def test_a_running_engines_files_are_never_evicted(tiny_model, tmp_path):
    def files_left_after_a_build(key):
        for path in tmp_path.glob("v*/*/*"):
            os.utime(path, (0, 0))
        cached_file(tmp_path, "a.bin", CacheKey(key), Builder())
        return {path.name for path in tmp_path.glob("v*/*/*")} & {"library.so", "weights.bin"}

    engine = engines.create(tiny_model, cache_dir=tmp_path)
    assert files_left_after_a_build("while it runs") == {"library.so", "weights.bin"}
    del engine
    gc.collect()
    assert files_left_after_a_build("once it is gone") == set()
