"""Sequence matching on generated roads, judged by where it puts each frame."""

import time

import numpy as np
import pytest
from routes import SPACING, World, evenly, outcome, road, unevenly

from netvlad.retrieval.candidates import Candidates
from netvlad.retrieval.layout import Layout
from netvlad.retrieval.sequence import DEPTH, MODES, SequenceFilter, follow

KNOWN = 0.75
LENGTH = 1000
STREET = road((0, 0), (600, 0), (600, 400))
PLACES = STREET(evenly(LENGTH))

in_each_mode = pytest.mark.parametrize("mode", MODES)


def drive(world, truth, mode, places=PLACES, layout=None):
    return outcome(world.search(places, world.photograph(truth)), places, truth, mode, layout)


@in_each_mode
@pytest.mark.parametrize("way", ["evenly", "unevenly", "jerkily", "backwards", "there and back"])
def test_a_drive_is_followed_where_single_frames_fail(mode, way):
    world = World()
    uneven = unevenly(LENGTH, world.rng)
    metres = {
        "evenly": evenly(LENGTH),
        "unevenly": uneven,
        "jerkily": SPACING * world.rng.uniform(0.5, 2.5, 120).cumsum(),
        "backwards": uneven[::-1],
        "there and back": np.r_[uneven[:70], uneven[70::-1]],
    }[way]
    truth = STREET(metres)
    found = world.search(PLACES, world.photograph(truth))
    alone = np.linalg.norm(found.positions[:, 0] - truth, axis=1) <= 2 * SPACING
    right, confidence = outcome(found, PLACES, truth, mode)
    assert alone.mean() < 0.85
    assert right.mean() > {"online": 0.93, "offline": 0.98}[mode]
    assert (confidence >= KNOWN).mean() > 0.75
    assert right[confidence >= KNOWN].mean() > 0.97


@in_each_mode
@pytest.mark.parametrize("noise", [0, 0.5])
def test_a_stop_keeps_its_place(mode, noise):
    world = World()
    frames = np.r_[:40, [40] * 60, 41:80]
    truth = STREET(evenly(LENGTH, 100))
    views = world.photograph(truth, 3)[frames]
    views += noise * world.rng.normal(size=views.shape)
    right, confidence = outcome(world.search(PLACES, views), PLACES, truth[frames], mode)
    assert right[10:].all()
    assert (confidence[40:100] >= KNOWN).all()


@in_each_mode
def test_a_stop_off_the_map_does_not_turn_one_chance_match_into_certainty(mode):
    world, known = World(), []
    for view in world.photograph(STREET(evenly(40)) + 5000):
        views = view + 0.5 * world.rng.normal(size=(30, len(view)))
        known.append(follow(world.search(PLACES, views), Layout(PLACES), mode).confidence[:, 0].max() >= KNOWN)
    assert not any(known)


@in_each_mode
def test_a_junction_leads_onto_a_road_that_was_mapped_at_another_time(mode):
    world = World()
    places = np.vstack([road((0, 0), (600, 0))(evenly(600)), road((300, 0), (300, 400))(evenly(400, 5))])
    places = world.rng.permutation(places)
    truth = road((0, 0), (300, 0), (300, 400))(evenly(700))
    right, _ = drive(world, truth, mode, places)
    assert right[10:].mean() > 0.95
    assert right[58:70].mean() > 0.8


@in_each_mode
@pytest.mark.parametrize("has_positions", [True, False])
def test_a_stretch_that_the_map_lacks_is_unknown_and_the_drive_is_found_after_it(mode, has_positions):
    world, mapped, metres = World(noise=3), evenly(LENGTH), evenly(LENGTH, 2)
    places = STREET(mapped[(mapped < 300) | (mapped >= 700)])
    layout = Layout(places if has_positions else places * np.nan)
    right, confidence = drive(world, STREET(metres), mode, places, layout)
    assert (confidence[(metres > 305) & (metres < 690)] >= KNOWN).mean() <= 0.03
    assert (right & (confidence >= KNOWN))[metres >= 700][:10].any()
    assert right[metres >= 750].mean() > 0.95


@in_each_mode
def test_a_tunnel_is_crossed_at_the_last_speed_and_is_unknown(mode):
    world, truth = World(noise=3), STREET(evenly(LENGTH)[::2])
    views = world.photograph(truth)
    views[40:55] = 0
    right, confidence = outcome(world.search(PLACES, views), PLACES, truth, mode)
    assert right[40:45].all()
    assert right[56:].all()
    assert (confidence[40:55] < KNOWN).all()


@in_each_mode
def test_a_cut_to_another_place_is_noticed(mode):
    world = World(noise=3)
    right, _ = drive(world, STREET(np.r_[evenly(200), evenly(900, 700)]), mode)
    assert right[5:40].all()
    assert right[44:].all()


@in_each_mode
@pytest.mark.parametrize("kind", ["none", "some", "noisy", "two passes"])
def test_any_positions_of_the_map_serve(mode, kind):
    world = World()
    places = np.vstack([PLACES, PLACES + 0.5]) if kind == "two passes" else PLACES
    positions = places + 4 * world.rng.normal(size=places.shape) * (kind == "noisy")
    if kind in ("none", "some"):
        positions[slice(None) if kind == "none" else np.r_[:20, 60:80]] = np.nan
    right, _ = drive(world, STREET(unevenly(LENGTH, world.rng)), mode, places, Layout(positions))
    assert right.mean() > 0.88


def test_the_unit_of_the_positions_does_not_matter():
    world = World()
    found = world.search(PLACES, world.photograph(STREET(evenly(300))))
    metres, kilometres = follow(found, Layout(PLACES)), follow(found, Layout(PLACES / 1000))
    assert (metres.ids[:, 0] == kilometres.ids[:, 0]).mean() > 0.95
    np.testing.assert_allclose(metres.confidence[:, 0], kilometres.confidence[:, 0], atol=0.02)


def test_online_answers_come_from_the_past_alone():
    world = World()
    found = world.search(PLACES, world.photograph(STREET(evenly(200))))
    whole, sequence = follow(found, Layout(PLACES), "online"), SequenceFilter(Layout(PLACES))
    stepped = Candidates.join([sequence.step(found.of_queries(slice(frame, frame + 1))) for frame in range(25)])
    np.testing.assert_array_equal(stepped.ids, whole.ids[:25])
    np.testing.assert_array_equal(stepped.confidence, whole.confidence[:25])


def test_the_order_that_reranking_gave_counts():
    world = World(noise=1)
    found = world.search(PLACES, world.photograph(PLACES[50:51]))
    order = np.r_[DEPTH - 1, : DEPTH - 1][None]
    assert follow(found.take(order), Layout(PLACES)).ids[0, 0] != found.ids[0, 0] == 50


@in_each_mode
@pytest.mark.parametrize("images", [1, 2, 3])
def test_a_tiny_map_gives_only_its_own_images(mode, images):
    world = World()
    found = follow(world.search(PLACES[:images], world.photograph(PLACES[:5])), Layout(PLACES[:images]), mode)
    assert set(found.ids.ravel()) == set(range(images))
    assert ((found.confidence >= 0) & (found.confidence <= 1)).all()


def test_a_frame_costs_the_same_in_a_map_a_thousand_times_as_large():
    world = World()
    found = world.search(PLACES, world.photograph(STREET(evenly(150))))

    def seconds(images):
        sequence, times = SequenceFilter(Layout(np.outer(np.arange(images), [SPACING, 0, 0]))), []
        for frame in range(len(found.ids)):
            start = time.perf_counter()
            sequence.step(found.of_queries(slice(frame, frame + 1))._replace(searched=images))
            times.append(time.perf_counter() - start)
        return min(times[5:])

    assert seconds(300_000) < 3 * seconds(300)
