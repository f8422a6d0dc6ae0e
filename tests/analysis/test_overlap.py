import pytest
from hypothesis import given
from hypothesis import strategies as st
from synthetic import own

from lightning_prof.analysis.finding import Explained, Finding, SideEffect, Specificity
from lightning_prof.analysis.overlap import resolve
from lightning_prof.remedies.records import Edit


def finding(name, seconds, specificity, action="forward", lines=(), **more):
    explains = Explained(seconds, specificity).within([action], stack=[own(line, "") for line in lines])
    return Finding("any", name, "", [Edit("Change it.", saving_s=seconds)], explains, **more)


def savings(*findings, wall_s=100, action_s=50):
    return {each.culprit: each.saving_s for each in resolve(findings, wall_s, lambda names: action_s * len(names))}


@pytest.mark.parametrize("order", [1, -1])
def test_the_more_specific_finding_replaces_one_whose_time_it_mostly_explains(order):
    both = [finding("phase", 10, Specificity.PHASE), finding("line", 6, Specificity.CODE, lines=[7])]
    assert savings(*both[::order]) == {"line": 6}


def test_a_finding_that_is_only_partly_explained_keeps_the_rest():
    both = [finding("phase", 10, Specificity.PHASE), finding("line", 2, Specificity.CODE, lines=[7])]
    assert savings(*both) == {"line": 2, "phase": 8}


def test_other_lines_and_other_actions_are_other_time():
    assert savings(
        finding("one", 5, Specificity.CODE, lines=[7]),
        finding("two", 4, Specificity.CODE, lines=[8]),
        finding("loading", 3, Specificity.PHASE, "fetch"),
    ) == {"one": 5, "two": 4, "loading": 3}


def test_what_is_spread_over_an_action_replaces_nothing_and_saves_only_what_is_left():
    explains = Explained(40, Specificity.PHASE).spread_over(["forward"])
    padding = Finding("any", "padding", "", [Edit("Pad less.", saving_s=40)], explains)
    assert savings(padding, finding("line", 30, Specificity.CODE, lines=[7])) == {"line": 30, "padding": 20}


def test_time_that_other_code_sets_off_is_added_to_the_finding_about_that_code():
    side_effect = SideEffect(frozenset(["fetch"]), "It also sets off collections.")
    collections = finding("gc", 2, Specificity.MECHANISM, "gc", side_effect=side_effect)
    assert savings(collections, finding("dataset", 5, Specificity.CODE, "fetch")) == {"dataset": 7}
    assert savings(collections) == {"gc": 2}


@given(
    st.lists(
        st.tuples(
            st.floats(0.1, 50),
            st.sampled_from(Specificity),
            st.sampled_from(["fetch", "forward", "backward"]),
            st.lists(st.integers(1, 3), max_size=2),
        ),
        max_size=8,
    )
)
def test_savings_never_add_up_to_more_than_the_time_that_there_is(drawn):
    kept = savings(*(finding(index, *each) for index, each in enumerate(drawn)), wall_s=120)
    assert sum(kept.values()) <= 120 + 1e-9
    for action in ("fetch", "forward", "backward"):
        assert sum(saved_s for index, saved_s in kept.items() if drawn[index][2] == action) <= 50 + 1e-9


def test_one_stall_hides_no_large_cost_of_every_step():
    both = [finding("stall", 35, Specificity.OCCASION), finding("dataset", 60, Specificity.CODE)]
    assert savings(*both, action_s=60) == {"stall": 35, "dataset": 25}


def test_collections_in_every_step_are_not_added_to_one_stall():
    collections = finding("gc", 4, Specificity.MECHANISM, "gc", side_effect=SideEffect(frozenset(["forward"]), ""))
    assert savings(collections, finding("stall", 3, Specificity.OCCASION)) == {"gc": 4, "stall": 3}


def test_settings_that_speed_up_the_same_work_multiply():
    explains = Explained(50, Specificity.MECHANISM).spread_over(["forward"])
    found = [Finding("setting", "", "", [Edit("Set it.", saving_s=each)], explains) for each in (40, 25, 25)]
    kept = resolve(found, 100, lambda names: 50)
    assert [each.saving_s for each in kept] == pytest.approx([40, 5, 2.5])
    assert ["Alone it would save about 25.0 s" in str(each.remedies[0].remarks) for each in kept] == [False, True, True]
