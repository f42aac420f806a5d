"""Large samples are decoded once, into a cache on disk, and change no result."""

import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rayfl.core.errors import RunError
from rayfl.core.notices import announcements_to
from rayfl.core.randomness import generator
from rayfl.data import cache, images, limits
from tests.data.support import build, build_object, encoded, npz, refused, write
from tests.support import small

PIXELS = generator(0).integers(256, size=(150, 6, 5, 3), dtype=np.uint8)
NUMBERS = generator(0).normal(size=(150, 7))
LABELS = np.arange(150) % 3
SOME = {"partition": {"name": "dirichlet_mix", "clients": 4, "samples": 20}, "subsample": {"train": 90}}


def archives(folder, x=PIXELS):
    npz(folder / "train.npz", x=x[:110], y=LABELS[:110])
    np.savez_compressed(folder / "test.npz", x=x[110:], y=LABELS[110:])
    return folder


def pictures(folder, sizes=((6, 5),)):
    for row in range(120):
        colour = (row, 0, 9) if row % 7 else row
        write(folder / str(row % 3) / f"{row}.png", encoded(colour, sizes[row % len(sizes)]))
    return folder


def joined(folder):
    members = [{"source": str(archives(folder / name)), "subsample": {"train": 50}} for name in "ab"]
    return {"name": "join", "members": members}


BUILDS = {
    "archives": lambda folder: build(archives(folder), **SOME),
    "resized": lambda folder: build(archives(folder), resize=[9, 4], **SOME),
    "numbers": lambda folder: build(archives(folder, NUMBERS), **SOME),
    "by columns": lambda folder: build(archives(folder, np.asfortranarray(NUMBERS))),
    "images": lambda folder: build(pictures(folder), **SOME),
    "mixed images": lambda folder: build(pictures(folder, [(6, 5), (6, 5), (3, 3)])),
    "python": lambda _: build_object((NUMBERS, LABELS), **SOME),
    "synthetic": lambda _: build({"name": "synthetic", "samples": 301, "features": 7}),
    "join": lambda folder: build(joined(folder)),
}


def facts(federation):
    return federation.x.tolist(), federation.digest(), federation.central_digest(), federation.notices()


def entries(folder):
    return [path for path in folder.iterdir() if path.is_dir()]


@pytest.mark.parametrize("source", BUILDS)
def test_the_federation_is_the_one_that_memory_gives(source, tmp_path, request):
    in_memory = BUILDS[source](tmp_path / "data")
    request.getfixturevalue("cached")
    mapped = BUILDS[source](tmp_path / "data")
    assert cache.entry_of(in_memory.x) is None
    assert cache.entry_of(mapped.x) is not None
    assert facts(mapped) == facts(in_memory) == facts(pickle.loads(pickle.dumps(mapped)))


def test_the_synthetic_samples_are_those_of_release_1(cached):
    assert build({"name": "synthetic", "samples": 301, "features": 7}).digest()[:16] == "294b9f372ab83af3"


def test_a_second_build_decodes_nothing_and_keeps_the_notices(cached, tmp_path, monkeypatch):
    folder, said = pictures(tmp_path / "data", [(6, 5), (6, 5), (3, 3)]), []
    with announcements_to(said.append):
        first = facts(build(folder))
        monkeypatch.setattr(images, "_pixels", None)
        assert facts(build(folder)) == first
    assert "40 of 120 images are stretched" in first[3][0]
    assert [text.startswith("Decoded 120 images") for text in said] == [True]


def test_other_labels_or_owners_give_another_digest_from_the_same_entry(cached, tmp_path):
    folder = archives(tmp_path / "data")
    assert len({build(folder, partition={"clients": clients}).digest() for clients in (2, 3)}) == 2
    assert len(entries(cached)) == 1


def test_a_file_that_changes_but_keeps_its_size_and_date_is_decoded_again(cached, tmp_path):
    file = npz(tmp_path / "a.npz", x=PIXELS, y=LABELS)
    before, status = build(file).x.copy(), file.stat()
    npz(file, x=255 - PIXELS, y=LABELS)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (build(file).x == 255 - before).all()


def test_an_entry_that_is_cut_short_is_decoded_again(cached, tmp_path):
    folder = archives(tmp_path / "data")
    before = facts(build(folder))
    os.truncate(entries(cached)[0] / cache.SAMPLES_FILE, 1000)
    assert facts(build(folder)) == before


def test_builds_at_the_same_time_share_one_entry(cached, tmp_path):
    folder = pictures(tmp_path / "data")
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(lambda _: build(folder).digest(), range(4)))) == 1
    assert len(entries(cached)) == 1


def test_a_bad_value_is_named_by_its_row_and_leaves_no_entry(cached, tmp_path):
    x = NUMBERS.copy()
    x[101, 3] = np.inf
    refused(r"a\.npz: row 101 has a NaN or an infinity", npz(tmp_path / "a.npz", x=x, y=LABELS))
    assert not entries(cached)


def test_samples_beyond_memory_train_as_within_it(run, tmp_path, monkeypatch, request):
    experiment = small({"data.source": str(npz(tmp_path / "a.npz", x=PIXELS, y=LABELS))})
    expected = run(experiment)
    request.getfixturevalue("cached")
    monkeypatch.setattr(limits, "MEMORY_BYTES", PIXELS.nbytes // 4)
    found = run(experiment)
    assert (found.fingerprint, found.results) == (expected.fingerprint, expected.results)
    refused("data.shift: the shifted samples would take", tmp_path / "a.npz", shift="corruptions")


def test_without_room_on_disk_they_stay_in_memory_if_they_fit(cached, tmp_path, monkeypatch):
    folder = archives(tmp_path / "data")
    monkeypatch.setattr(cache, "free_disk", lambda _: 5000)
    assert cache.entry_of(build(folder).x) is None
    monkeypatch.setattr(limits, "MEMORY_BYTES", 5000)
    refused("half of the memory.*its disk has only 5.0 kB free.*XDG_CACHE_HOME", folder)


@pytest.mark.parametrize(("is_short", "kept"), [(False, [0, 2]), (True, [0])])
def test_unused_entries_make_way(is_short, kept, cached, monkeypatch):
    for days in (0, 2, 31):
        (cached / str(days)).mkdir(parents=True)
        os.utime(cached / str(days), (time.time() - days * 24 * 3600,) * 2)
    if is_short:
        monkeypatch.setattr(cache, "free_disk", lambda _: 10**12 * (len(entries(cached)) == 1))
    cache.make_room(1)
    assert sorted(int(entry.name) for entry in entries(cached)) == kept


def test_a_pickle_holds_no_samples_and_says_when_they_are_gone(cached, tmp_path):
    x = build(archives(tmp_path / "data")).x
    whole, part = pickle.dumps(x), pickle.dumps(x[:3])
    assert len(whole) < 1000
    (entries(cached)[0] / cache.SAMPLES_FILE).unlink()
    assert (pickle.loads(part) == x[:3]).all()
    with pytest.raises(RunError, match="are gone"):
        pickle.loads(whole)


def test_only_its_owner_can_read_the_cache(cached, tmp_path):
    build(archives(tmp_path / "data"))
    assert cached.stat().st_mode & 0o077 == 0
