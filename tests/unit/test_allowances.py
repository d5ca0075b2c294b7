"""The gateway's bounds on what an agent and its users hold open."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from toolq_gateway.allowances import Allowance


def take_all(allowance, user):
    taken = 0
    while allowance.has_room("app", user):
        allowance.add("app", user, 1)
        taken += 1
    return taken


def test_each_greedy_user_leaves_half_for_the_others():
    allowance = Allowance(for_each_user=1000, for_an_agent=1000)
    assert [take_all(allowance, user) for user in ("ann", "bob", "cat")] == [500, 250, 125]


def test_an_agent_without_users_may_take_it_all():
    allowance = Allowance(for_each_user=1000, for_an_agent=1000)
    assert take_all(allowance, None) == 1000
    assert allowance.has_room("another", None, 1000)


@given(st.lists(st.tuples(st.sampled_from([None, "ann", "bob", "cat"]), st.integers(-8, 8))))
def test_no_order_of_taking_and_giving_back_passes_a_bound(steps):
    allowance, held = Allowance(for_each_user=10, for_an_agent=24), Counter()
    for user, count in steps:
        if allowance.has_room("app", user, count) if count > 0 else held[user] >= -count:
            allowance.add("app", user, count)
            held[user] += count
        assert held[user] <= 10
        assert held.total() <= 24
    for user, count in held.items():
        allowance.add("app", user, -count)
    assert take_all(allowance, "ann") == 10
