"""Folders, their cache, held-out splits and training crops."""

import errno
import os
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from edmsound import corpus as corpus_module
from edmsound import folders
from edmsound.audio import read_audio, write_audio
from edmsound.corpus import NO_LABEL, Corpus
from edmsound.folders import Folder, Recording, read_folder, split, suggest_rate, suggest_seconds
from edmsound.storage import atomic_write, cache_root, cache_size, clear_cache


def noise(seed, samples=2_000):
    return 0.1 * torch.randn(samples, generator=torch.Generator().manual_seed(seed))


def seeded():
    return torch.Generator().manual_seed(0)


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Six clips in two class folders, and an empty cache."""
    monkeypatch.setenv("EDMSOUND_CACHE", str(tmp_path / "cache"))
    for index in range(6):
        write_audio(tmp_path / "sounds" / ("dog", "rain")[index % 2] / f"{index}.wav", noise(index), 8_000)
    return tmp_path / "sounds"


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that get decoded."""
    names = []

    def spy(path, *arguments, **options):
        names.append(path.name)
        return read_audio(path, *arguments, **options)

    monkeypatch.setattr(folders, "read_audio", spy)
    return names


def test_clutter_is_ignored_without_a_word(root, caplog):
    (root / "__MACOSX").mkdir()
    for name in [".DS_Store", "dog/._0.wav", "__MACOSX/0.wav", "Thumbs.db", "0.wav.asd", "0.wav.reapeaks", "0.pkf"]:
        (root / name).write_text("clutter")
    folder = read_folder(root)
    assert len(folder.recordings) == 6 and not folder.skipped and not caplog.text


def test_links_are_followed_but_never_round_in_circles(root):
    write_audio(root.parent / "elsewhere/a.wav", noise(10), 8_000)
    write_audio(root.parent / "private/b.wav", noise(11), 8_000)
    links = {"dog/loop": root, "up": root.parent, "alias": root / "rain", "wind": root.parent / "elsewhere"}
    for name, target in {**links, "self.wav": root / "self.wav", "gone.wav": root / "nothing"}.items():
        (root / name).symlink_to(target)
    folder = read_folder(root)
    assert Counter(recording.label for recording in folder.recordings) == {"dog": 3, "rain": 3, "wind": 1}
    assert [path for path, _ in folder.skipped] == ["gone.wav", "self.wav"]


def test_unreadable_files_and_folders_are_named_and_tried_again(root, monkeypatch):
    def refusing(function, name):
        def call(path, *arguments, **options):
            if Path(path).name == name:
                raise PermissionError(errno.EACCES, "Permission denied")
            return function(path, *arguments, **options)

        return call

    with monkeypatch.context() as patch:  # permission bits would not stop a test run as root
        patch.setattr(Path, "open", refusing(Path.open, "0.wav"))
        patch.setattr(os, "scandir", refusing(os.scandir, "rain"))
        skipped = read_folder(root).skipped
    assert skipped == [("dog/0.wav", "unreadable: permission denied"), ("rain/", "unreadable: permission denied")]
    assert len(read_folder(root).recordings) == 6


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf8_is_read(root):
    (root / "dog/0.wav").rename(root / "dog" / os.fsdecode(b"caf\xe9.wav"))
    assert len(read_folder(root).recordings) == len(read_folder(root).recordings) == 6


def test_a_folder_with_nothing_usable_gets_one_clear_line(tmp_path):
    with pytest.raises(ValueError, match="has no audio files$"):
        read_folder(tmp_path)
    (tmp_path / "a.wav").write_text("notes")
    with pytest.raises(ValueError, match=r"no usable audio files: 1 skipped, such as a.wav \(unreadable"):
        read_folder(tmp_path)
    with pytest.raises(ValueError, match="is a file, not a folder"):
        read_folder(tmp_path / "a.wav")


def test_metadata_beats_folders_and_its_gaps_are_reported(root, caplog):
    (root / "metadata.csv").write_text("file_name,label\ndog/0.wav,wolf\nrain/1.wav,wolf\nlost.wav,owl\n")
    folder = read_folder(root)
    assert (folder.rule, folder.labels, folder.skipped[0].path) == ("metadata.csv", ["wolf"], "lost.wav")
    assert "4 of 6 files have no label" in caplog.text
    assert Corpus.from_folder(folder, 8_000).labels.tolist() == [0, NO_LABEL, NO_LABEL, 0, NO_LABEL, NO_LABEL]


def test_each_file_is_decoded_once_whatever_follows(root, decoded):
    for rate in (8_000, 16_000, 8_000):
        Corpus.from_folder(read_folder(root), rate)
    assert sorted(decoded) == [f"{index}.wav" for index in range(6)]


def test_a_second_start_does_not_pack_again(root, monkeypatch):
    first = Corpus.from_folder(read_folder(root), 16_000).crops(8, 999, seeded())
    monkeypatch.delattr(corpus_module, "_pack")
    assert torch.equal(Corpus.from_folder(read_folder(root), 16_000).crops(8, 999, seeded())[0], first[0])


def test_an_edit_is_noticed_even_with_the_same_size_and_date(root):
    before, status = Corpus.from_folder(read_folder(root), 8_000).waveform(0), (root / "dog/0.wav").stat()
    write_audio(root / "dog/0.wav", -noise(0), 8_000)
    os.utime(root / "dog/0.wav", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert torch.equal(Corpus.from_folder(read_folder(root), 8_000).waveform(0), -before)


def test_a_cleared_or_damaged_cache_changes_nothing(root):
    folder = read_folder(root)
    expected = Corpus.from_folder(folder, 8_000).crops(8, 999, seeded())[0]
    assert cache_size()["corpus"] > 6 * 2_000 * 4
    for path in [*cache_root().rglob("*.f32"), *cache_root().rglob("*.json")]:
        path.write_bytes(path.read_bytes()[:100])
    assert torch.equal(Corpus.from_folder(read_folder(root), 8_000).crops(8, 999, seeded())[0], expected)
    assert clear_cache() > 0 and not cache_size()
    assert torch.equal(Corpus.from_folder(folder, 8_000).crops(8, 999, seeded())[0], expected)


def test_an_interrupted_reading_is_picked_up(root, decoded, monkeypatch):
    def interrupt(waveform):
        if len(decoded) == 4:
            raise KeyboardInterrupt
        return 1.0

    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(folders, "peak", interrupt)
        read_folder(root)
    assert len(read_folder(root).recordings) == 6 and len(decoded) == 7


def test_threads_and_long_recordings_give_the_same_corpus(root, monkeypatch):
    write_audio(root / "dog/1-long.wav", noise(7, 9_000), 8_000)
    results = []
    for threads, long in [(1, 2**24), (4, 5_000)]:
        clear_cache()
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        for module in (folders, corpus_module):
            monkeypatch.setattr(module, "LONG", long)
        corpus = Corpus.from_folder(read_folder(root), 16_000)
        results.append(torch.cat([corpus.waveform(index) for index in range(7)]))
    assert torch.equal(*results)


def test_worker_processes_read_what_one_process_does(root, decoded, monkeypatch):
    (root / "rain/notes.wav").write_text("notes")
    alone = read_folder(root)
    clear_cache()
    decoded.clear()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(folders, "WORTH_PROCESSES", 0)
    assert read_folder(root) == alone
    assert all(len(recording.load()) == 2_000 for recording in alone.recordings) and decoded == ["0.wav"]


def test_a_full_disk_still_reads_and_refuses_to_pack_by_name(root, monkeypatch):
    usage = shutil.disk_usage(root)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1_000))
    folder = read_folder(root)
    assert not list(cache_root().rglob("*.f32")) and len(folder.recordings[0].load()) == 2_000
    with pytest.raises(OSError, match="set EDMSOUND_CACHE"):
        Corpus.from_folder(folder, 8_000)


def test_a_write_that_fills_the_disk_names_the_file_and_keeps_the_old_one(tmp_path):
    (tmp_path / "model.json").write_text("old")
    with pytest.raises(OSError, match="No space.*model.json"), atomic_write(tmp_path / "model.json") as temporary:
        temporary.write_text("ne")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.skipif(sys.platform != "linux", reason="counts open files in /proc")
def test_a_corpus_holds_one_file_open(root):
    before = len(list(Path("/proc/self/fd").iterdir()))
    corpus = Corpus.from_folder(read_folder(root), 8_000)
    corpus.crops(64, 500, seeded())
    assert len(list(Path("/proc/self/fd").iterdir())) <= before + 1


def test_real_folders_get_their_labels_rates_and_lengths(shared):
    foley, digits = read_folder(shared / "data/esc10"), read_folder(shared / "data/fsdd")
    assert (len(foley.recordings), foley.rule, suggest_rate(foley), suggest_seconds(foley)) == (
        (318, "class folders", 22_050, 5.0)
    )
    assert (len(digits.recordings), digits.rule, suggest_rate(digits), suggest_seconds(digits)) == (
        (2_700, "file-name prefix", 8_000, 1.0)
    )
    assert {"dog bark", "fire crackling"} < set(foley.labels) and digits.labels == list("0123456789")
    training, held_out = ({item.path.rsplit("-", 1)[0] for item in side.recordings} for side in split(foley, 0.2))
    assert not training & held_out and len({name.split("/")[0] for name in held_out}) == 10


def test_copies_of_a_file_stay_on_one_side(root):
    write_audio(root / "dog/copy.flac", noise(0), 8_000)
    sides = [{item.path for item in split(read_folder(root), 0.5, seed)[1].recordings} for seed in range(12)]
    assert {len(side & {"dog/0.wav", "dog/copy.flac"}) for side in sides} == {0, 2}


def made_up(rows):
    recordings = [Recording(f"{index}", *row[:2], 1.0, 8_000, row[2], Path()) for index, row in enumerate(rows)]
    return Folder(Path(), "metadata.csv", [], recordings, [])


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(st.sampled_from(["a", "b", None]), *[st.integers(0, 30).map(str)] * 2), min_size=1, max_size=25),
    st.floats(0, 0.99),
    st.integers(0, 2**64),
)
def test_a_split_loses_nothing_leaks_nothing_and_trains_every_label(rows, share, seed):
    folder = made_up(rows)
    training, held_out = (side.recordings for side in split(folder, share, seed))
    assert sorted(training + held_out, key=lambda item: int(item.path)) == folder.recordings
    for trait in (lambda item: item.group, lambda item: item.key):
        assert not set(map(trait, training)) & set(map(trait, held_out))
    assert {item.label for item in training} == {row[0] for row in rows}


def test_a_split_is_stratified_and_spares_a_class_of_one():
    labels = ["many"] * 100 + ["four"] * 4 + ["two"] * 2 + ["one"]
    _, held_out = split(made_up((label, f"{index}", f"{index}") for index, label in enumerate(labels)), 0.1)
    assert Counter(item.label for item in held_out.recordings) == {"many": 10, "four": 1}
    pairs = made_up((f"{index // 2}", f"{index}", f"{index}") for index in range(20))
    assert len(split(pairs, 0.05)[1].recordings) == 2


def test_two_recordings_of_unequal_size_still_give_a_held_out_one():
    rows = [("a", "big" if index else "small", f"{index}") for index in range(9)]
    assert all(
        [item.group for item in split(made_up(rows), 0.02, seed)[1].recordings] == ["small"] for seed in range(5)
    )


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 3_000), min_size=1, max_size=4), st.integers(1, 2_000))
def test_every_crop_is_a_stretch_of_one_recording_with_its_label(lengths, samples):
    ramps = [10_000 * index + torch.arange(1.0, length + 1) for index, length in enumerate(lengths)]
    crops, labels = Corpus.from_tensors(ramps, range(len(ramps)), 8_000).crops(12, samples, seeded())
    for crop, label in zip(crops, labels.tolist(), strict=True):
        start, size = int(crop[0]) - 10_000 * label - 1, min(samples, lengths[label])
        assert torch.equal(crop[:size], ramps[label][start : start + size]) and not crop[size:].any()


def test_crops_depend_on_the_generator_alone_and_not_on_the_volume():
    waveforms = [noise(seed, 9_000) * torch.linspace(1, 0, 9_000) ** 4 for seed in range(3)]
    loud, quiet = (Corpus.from_tensors([gain * item for item in waveforms], None, 8_000) for gain in (1, 2**-10))
    state = torch.get_rng_state()
    assert torch.equal(loud.crops(50, 700, seeded())[0], 2**10 * quiet.crops(50, 700, seeded())[0])
    assert torch.equal(state, torch.get_rng_state())
    assert quiet.peak * 2**10 == loud.peak and quiet.level * 2**10 == pytest.approx(loud.level)


def test_long_recordings_get_more_crops_but_not_in_proportion():
    corpus = Corpus.from_tensors([noise(0, 16_000), noise(1, 1_600_000)], [0, 0], 8_000)
    indices, starts = corpus.locate(20_000, 8_000, seeded())
    assert 8 < (indices == 1).sum() / (indices == 0).sum() < 12
    tenths = np.histogram(starts[indices == 1], 10, (0, 1_592_000))[0]
    assert tenths.min() > 0.8 * tenths.max()


def test_one_knock_does_not_mute_a_long_quiet_recording():
    rain = 0.01 * noise(0, 800_000)
    rain[:100] = 1
    _, starts = Corpus.from_tensors([rain], None, 8_000).locate(1_000, 8_000, seeded())
    assert (starts > 8_000).mean() > 0.9


@pytest.mark.parametrize(
    ("waveforms", "labels", "cause"),
    [
        ([], [], "no sound"),
        ([torch.zeros(9)], [0], "no sound"),
        ([noise(0) / 0], [0], "NaN"),
        ([noise(0)], [], "labels"),
    ],
)
def test_a_corpus_refuses_what_cannot_be_trained_on(waveforms, labels, cause):
    with pytest.raises(ValueError, match=cause):
        Corpus.from_tensors(waveforms, labels, 8_000)
