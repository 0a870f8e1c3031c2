"""Training and sampling through the public functions, on a small synthetic folder."""

import json
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from edmsound import Pipeline, distill, train
from edmsound.audio import write_audio
from edmsound.fast_network import NetworkSettings
from edmsound.model_files import BUNDLED, find_model
from edmsound.fast_model import FastModel, FastSettings
from edmsound.models import PaperSettings
from edmsound.presets import PRESETS, Preset
from edmsound.solvers import SOLVERS
from edmsound.spectrogram import SpectrogramTransform
from edmsound.synthetic import synthesise, write_demo_set
from edmsound.unet import UNetSettings

SMALL = Preset(FastSettings(NetworkSettings((32, 32))), batch_size=4)
PAPER = replace(
    PRESETS["paper-tiny"], model=PaperSettings(SpectrogramTransform(126, 64), UNetSettings(8, (1, 2), 1, 0))
)


@pytest.fixture(scope="module")
def sounds(tmp_path_factory):
    return write_demo_set(tmp_path_factory.mktemp("data") / "sounds", count=3, seconds=0.3, sample_rate=8_000)


def test_an_interrupted_run_ends_with_the_same_weights(sounds, tmp_path, monkeypatch):
    train(sounds, tmp_path / "whole", steps=12, preset=SMALL)
    forward, calls = FastModel.forward, []

    def interrupt_once(*arguments):
        calls.append(None)
        if len(calls) == 5:
            signal.raise_signal(signal.SIGINT)
        return forward(*arguments)

    monkeypatch.setattr(FastModel, "forward", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        train(sounds, tmp_path / "broken", steps=12, preset=SMALL)
    with pytest.raises(FileNotFoundError, match="no finished model"):
        Pipeline.from_pretrained(tmp_path / "broken")
    with pytest.raises(ValueError, match="batch_size"):
        train(sounds, tmp_path / "broken", steps=12, preset=SMALL, batch_size=2)
    assert train(sounds, tmp_path / "broken", steps=12, preset=SMALL).resumed_from_step == 5
    whole, broken = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "broken"))
    torch.testing.assert_close(broken, whole, rtol=0, atol=0)


def test_one_quiet_clip_trains_like_a_loud_one(tmp_path):
    losses, levels = [], []
    for name, gain in (("loud", 1), ("quiet", 0.01)):
        (tmp_path / name).mkdir()
        write_audio(tmp_path / name / "only.wav", gain * synthesise("rain", 0, 0.5, 8_000), 8_000, bits=32)
        train(tmp_path / name, tmp_path / f"{name} model", steps=10, preset=SMALL)
        pipeline = Pipeline.from_pretrained(tmp_path / f"{name} model")
        losses.append(pipeline.history[-1]["loss"])
        levels.append(float(pipeline(seed=0)[0].waveform.std()) / gain)
    assert pipeline.labels == []
    assert losses[0] == pytest.approx(losses[1], rel=0.02)
    assert levels[0] == pytest.approx(levels[1], rel=0.25)


def test_the_papers_design_trains_distils_and_samples_with_every_solver(sounds, tmp_path):
    train(sounds, tmp_path / "teacher", steps=2, preset=PAPER)
    distill(tmp_path / "teacher", sounds, tmp_path / "student", steps=1)
    pipeline = Pipeline.from_pretrained(tmp_path / "student")
    assert pipeline.network_calls() == 5
    for choice in [{}, *({"solver": solver, "steps": 2} for solver in SOLVERS)]:
        (clip,) = pipeline("bell", seed=0, seconds=0.123, **choice)
        assert clip.waveform.shape == (984,) and clip.waveform.isfinite().all() and clip.waveform.any()


@pytest.mark.parametrize(("preset", "rate"), [("default", 22_050), ("full-band", 48_000)])
def test_the_rate_follows_the_preset(preset, rate, tmp_path):
    (tmp_path / "sounds").mkdir()
    write_audio(tmp_path / "sounds" / "hiss.wav", 0.1 * torch.randn(12_000, generator=torch.manual_seed(0)), 48_000)
    train(tmp_path / "sounds", tmp_path / "model", steps=1, preset=preset, batch_size=2)
    (clip,) = Pipeline.from_pretrained(tmp_path / "model")(seed=0, steps=6)
    low, high = (half.square().mean() for half in torch.fft.rfft(clip.waveform).abs().chunk(2))
    assert clip.sample_rate == rate and high > low / 10


def test_the_bundled_models_are_small_credited_and_distilled():
    folders = [find_model(name) for name in BUNDLED]
    assert sum(path.stat().st_size for folder in folders for path in folder.iterdir()) <= 24e6
    for folder, licence in zip(folders, ("CC BY 3.0", "CC BY-SA 4.0"), strict=True):
        assert licence in (folder / "README.md").read_text()
        assert json.loads((folder / "config.json").read_text())["format_version"] == 1
        assert Pipeline.from_pretrained(folder).network_calls() == 5


def test_the_bundled_digits_are_recognised():
    from edmsound.digit_classifiers import DigitClassifier

    clips, classifier = Pipeline.from_pretrained("digits")(count=2, seed=0), DigitClassifier()
    heard = classifier.logits(classifier([clip.waveform for clip in clips], 8_000)).argmax(1)
    assert (heard == torch.tensor([int(clip.label) for clip in clips])).sum() >= 18


def test_a_model_loads_from_the_hub_by_name(monkeypatch):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **_: asked.append(name) or find_model("digits")
    )
    assert Pipeline.from_pretrained("someone/digits").sample_rate == 8_000
    assert asked == ["someone/digits"]


def test_training_and_sampling_need_no_audio_library(tmp_path):
    script = f"""
import sys, pathlib
sys.modules.update(av=None, soundfile=None, nbdev=None)
from edmsound import Pipeline, corpus, learning, model_files, presets, synthetic, training
preset, out = presets.Preset(batch_size=2), pathlib.Path({str(tmp_path / "model")!r})
data = corpus.Corpus.from_tensors([synthetic.synthesise("bell", 0, 0.3, 8000)], None, 8000)
config = model_files.ModelConfig(preset.model.at_rate(8000), [], 8000, 0.3, preset.sampling)
learning.train_corpus(data, config, preset, training.Budget(steps=1), out)
print(len(Pipeline.from_pretrained(out)(steps=2)[0].waveform))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "2400\n"
