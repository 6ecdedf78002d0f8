"""Limits, loops and scores under every search, with models that are written out by hand."""

import numpy as np
import pytest
from decoding import NOTHING, Scripted, scripted_output, write

from speechlm.generate.hypothesis import Bounds

END = Scripted.END
SEARCHES = [{}, {"temperature": 0.05}, {"beam_size": 2}, {"beam_size": 5}]
every_search = pytest.mark.parametrize("options", SEARCHES, ids=str)


def best(rule, limit, **options):
    return write(Scripted, [scripted_output(rule, limit, **options)])[0]


def spells(prefix):
    """Sure of 1 2 3 4; after any other beginning, it ends at once."""
    is_on_track = prefix == (1, 2, 3, 4)[: len(prefix)] and len(prefix) < 4
    return {len(prefix) + 1: 0.9} if is_on_track else {END: 0.9}


@every_search
def test_a_score_is_the_same_under_every_search(options):
    for penalty in (0, 1):
        [found] = best(spells, Bounds(0, 9, NOTHING), length_penalty=penalty, **options)
        assert found.tokens[:, 0].tolist() == [1, 2, 3, 4] and not found.cut_off
        assert found.score == pytest.approx(5 * np.log(0.9) / 5**penalty, abs=1e-5)


@every_search
@pytest.mark.parametrize("room", [1, 2, 3, 4])
def test_an_answer_without_room_is_whole_or_marked(options, room):
    [found] = best(spells, Bounds(0, room, NOTHING, cramped=True), **options)
    assert found.tokens[:, 0].tolist() == [1, 2, 3, 4][:room]
    assert found.cut_off == (room < 4)


@every_search
def test_a_start_that_fills_the_room_is_marked(options):
    [found] = best(spells, Bounds(0, 2, np.array([[1], [2]]), cramped=True), **options)
    assert found.cut_off


@every_search
def test_a_loop_is_cut_off_early_and_scores_below_a_sound_answer(options):
    limit = Bounds(0, 400, NOTHING, cramped=True, loop_frames=30)
    [loop] = best(lambda prefix: {len(prefix) % 2: 0.99, 2: 0.008}, limit, **options)
    assert loop.cut_off and len(loop.tokens) == 30
    assert loop.score < best(spells, limit, **options)[0].score


@every_search
def test_long_text_that_does_not_repeat_is_not_taken_for_a_loop(options):
    text = [*np.random.default_rng(0).integers(END, size=90).tolist(), END]
    limit = Bounds(0, 400, NOTHING, cramped=True, loop_frames=30)
    [found] = best(lambda prefix: {text[min(len(prefix), 90)]: 0.99}, limit, **options)
    assert found.tokens[:, 0].tolist() == text[:-1] and not found.cut_off


@pytest.mark.parametrize("ends_at", [25, 1000])
def test_a_loop_does_not_win_by_growing_surer(ends_at):
    def rule(prefix):
        if not prefix:
            return {1: 0.6, 0: 0.02, END: 0.37}
        if prefix[0] == 1:
            return {END: 0.8} if len(prefix) == 3 else {2: 0.8}
        return {0 if len(prefix) < ends_at else END: 0.9999}

    limit = Bounds(0, 400, NOTHING, cramped=True, loop_frames=60)
    [found] = best(rule, limit, beam_size=4)
    assert found.tokens[:, 0].tolist() == [1, 2, 2]
