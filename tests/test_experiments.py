"""The paper's experiments, on synthetic folds and barely trained models, in cases whose answer is known."""

import json
from dataclasses import replace

import pytest
import torch
from cheap_embedders import spectrum

from edmsound import experiment_benchmarks as experiments
from edmsound.audio import Clip, write_audio
from edmsound.benchmarks import bench
from edmsound.clips import Clips
from edmsound.folders import read_folder
from edmsound.learning import train
from edmsound.peers import write_clips
from edmsound.presets import PRESETS
from edmsound.quality_benchmarks import hold_out
from edmsound.solvers import SOLVERS
from edmsound.synthetic import synthesise

RATE, LABELS = 8_000, ("bird", "knock")
SMALL = replace(PRESETS["default"], batch_size=2, sampling=replace(PRESETS["default"].sampling, steps=2))


@pytest.fixture(scope="module")
def folds(tmp_path_factory):
    """Six clips of each class to train on, and four held out."""
    folder = tmp_path_factory.mktemp("folds")
    for number, label in enumerate(LABELS):
        for seed in range(10):
            name = f"{1 + (seed >= 6)}-{number}{seed}-A.wav"
            write_audio(folder / label / name, synthesise(label, seed, 1.0, RATE), RATE)
    return folder


@pytest.fixture(scope="module")
def settings(folds, tmp_path_factory):
    root = tmp_path_factory.mktemp("experiments")
    train(hold_out(read_folder(folds))[0], root / "model", steps=2, preset=SMALL, held_out=0)
    return {"model": str(root / "model"), "work": str(root / "work"), "embedder": "cheap_embedders:spectrum"}


@pytest.fixture(scope="module")
def race(folds, tmp_path_factory):
    """A peer that plays its training set back."""
    folder, training = tmp_path_factory.mktemp("race"), hold_out(read_folder(folds))[0]
    clips = Clips(Clip(each.load(), RATE, each.label) for each in training.recordings)
    write_clips(folder / "diffusers.safetensors", clips, {"steps": 1})
    return str(folder)


def test_solvers_share_their_noise_and_keep_to_their_budgets(folds, settings, tmp_path):
    bench("solvers", folds, out=tmp_path / "solvers.json", budgets=[1, 3], count=3, **settings)
    record = json.loads((tmp_path / "solvers.json").read_text())
    assert record["arguments"]["settings"]["work"] == "work"
    one_call = [row for row in record["rows"] if row["budget"] == 1]
    assert [row["solver"] for row in one_call] == list(SOLVERS)
    for row in one_call:  # a single call is the same step whatever the solver
        assert row["minus_euler"]["fad"] == pytest.approx({"value": 0, "low": 0, "high": 0}, abs=1e-2)
        assert row["error"]["value"] > 0
    assert {row["solver"]: row["steps"] for row in record["rows"]}.items() >= {("heun", 2), ("dpm-3s", 1), ("euler", 3)}


def test_a_peer_that_replays_the_training_set_is_on_every_class_floor(folds, settings, race):
    result = experiments.classes(folds, race=race, count=6, **settings)
    for row in (result["pooled"], *result["classes"].values()):
        assert row["systems"]["diffusers"]["fad"]["value"] == pytest.approx(row["fad_floor"], rel=0.01)
        assert row["minus_ours"]["diffusers"]["fad"]["value"] < 0


def test_replication_names_the_peer_that_copies(folds, settings, race):
    systems = experiments.replication(folds, race=race, count=6, few=1, steps=1, **settings)["systems"]
    assert {name: row["counts"]["copy"] for name, row in systems.items() if name != "held-out"} == {
        "edmsound": 0,
        "diffusers": 12,
        "overfitted": 0,
    }
    assert len(systems["diffusers"]["copied"]) == 12 and len(systems["held-out"]["similarity"]) == 8


def test_triplet_finds_planted_copies_and_pairs_its_gain(folds, settings):
    stages = experiments.triplet(folds, count=3, updates=[20], **settings)["stages"]
    frozen, tuned = (stages[name]["planted"]["paper's augmentations"] for name in ("frozen", "20 updates"))
    assert frozen["right_source"]["value"] > 0.5 and frozen["separation"]["value"] > 0.6
    assert frozen["gain"] == {"value": 0, "low": 0, "high": 0} and tuned["cosines"] != frozen["cosines"]
    assert tuned["gain"]["value"] == pytest.approx(tuned["separation"]["value"] - frozen["separation"]["value"])


def test_alpha_reaches_each_model_and_a_second_run_trains_nothing(folds, tmp_path, monkeypatch):
    options = {"alphas": [1, 0.5], "steps": 1, "repeats": 1, "count": 3, "preset": SMALL, "embedder": spectrum}
    first = experiments.amplitude(folds, work=str(tmp_path), **options)
    configs = [json.loads(path.read_text()) for path in tmp_path.glob("model-*/config.json")]
    assert sorted(config["settings"]["alpha"] for config in configs) == [0.5, 1]
    monkeypatch.setattr("edmsound.trials.train", None)
    assert experiments.amplitude(folds, work=str(tmp_path), **options) == first
    assert experiments.with_alpha(PRESETS["paper-tiny"], 1).model.spectrogram.alpha == 1


def test_an_untrained_model_is_far_from_the_floor_without_labels(folds):
    result = experiments.unconditional(folds, steps=1, clips=8, preset=SMALL)
    assert result["scores"]["fid"] > result["scores"]["fid_floor"] and not result["scores"]["classes"]
    assert torch.tensor([share["value"] for share in result["digit_shares"]]).sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("solvers", {"budgets": 10}, "budgets must be a list"),
        ("solvers", {"count": 7}, "count must be from 2 to 6"),
        ("alpha", {"alphas": [2]}, "alphas must be"),
        ("classes", {"count": 2, "race": "nowhere"}, "run edmsound bench peers"),
    ],
)
def test_bad_settings_are_refused_before_any_training(folds, name, options, message, monkeypatch):
    monkeypatch.setattr("edmsound.trials.train", None)
    with pytest.raises(ValueError, match=message):
        bench(name, folds, embedder=spectrum, **options)
