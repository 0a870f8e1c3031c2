"""What edits, loops and blends sound like, measured on the bundled model."""

import numpy as np
import pytest

from edmsound import Editor, Pipeline
from edmsound.delivery import Delivery
from edmsound.editing_benchmarks import band_levels, event_ranks, similarity


@pytest.fixture(scope="module")
def foley():
    return Pipeline.from_pretrained("foley")


@pytest.mark.parametrize("steps", [None, 6], ids=["student", "teacher"])
@pytest.mark.parametrize(
    ("label", "strengths"),
    # Crackle has only fine detail, so halfway it is already unrelated, and the order of two zeros is chance.
    [("dog bark", (0, 0.05, 0.2, 0.35, 0.5, 1)), ("fire crackling", (0, 0.05, 0.2, 0.35, 1))],
)
def test_similarity_falls_with_the_strength(foley, steps, label, strengths):
    (source,) = foley(label, seed=0, seconds=2)
    editor = Editor(foley, source, plan=foley.plan(steps=steps))
    curve = [similarity(source, editor.vary(strength)) for strength in strengths]
    assert curve == sorted(curve, reverse=True) and curve[1] > 0.9 and curve[-1] < 0.5


def test_a_long_extension_keeps_its_level(foley):
    (source,) = foley("rain", seed=0, seconds=2)
    levels = Editor(foley, source).extend(12).waveform.view(4, -1).std(1) / source.waveform.std()
    assert levels.min() > 0.5 and levels.max() < 2


@pytest.mark.parametrize("rate", [22_050, 48_000])
def test_a_seam_is_an_ordinary_moment(foley, rate):
    def mean_rank(loop):
        clips = [Delivery(rate).prepare(c, loop=loop) for c in foley("helicopter", 8, 0, seconds=0.77, loop=loop)]
        assert {len(clip.waveform) for clip in clips} == {round(16_978 / 22_050 * rate)}
        return np.mean([event_ranks(clip.waveform.repeat(2), rate, [clip.seconds]) for clip in clips])

    assert mean_rank(True) < min(0.75, mean_rank(False))


def test_a_blend_moves_from_one_label_to_the_other(foley):
    (rain,) = foley("rain", seed=0, seconds=1)
    blends = foley([{"rain": 1 - share, "helicopter": share} for share in (0.05, 0.5, 0.95)], seed=0, seconds=1)
    near, middle, far = (similarity(rain, clip) for clip in blends)
    assert near > middle > far


@pytest.mark.parametrize("loop", [False, True])
def test_a_clip_of_several_segments_has_its_length_and_keeps_its_level(foley, loop):
    (clip,) = foley("rain", seed=0, seconds=64, loop=loop)
    levels = clip.waveform.view(32, -1).std(1)
    assert clip.seconds == 64 and levels.max() < 2 * levels.min()


def test_clips_of_one_label_differ_in_colour_and_a_far_variation_keeps_its_source_s(foley):
    def colour(clip):
        levels = band_levels(clip.waveform, clip.sample_rate).mean(1)
        return levels - levels.mean()

    source, *others = foley("rain", 5, seed=0, seconds=1)
    varied = Editor(foley, source).vary(1.0)
    distances = [float((colour(clip) - colour(source)).std()) for clip in (varied, *others)]
    assert distances[0] < min(distances[1:]) and max(distances) > 3
