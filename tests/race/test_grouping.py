from tests.examples import product, profiled
from uncliff.operators.problem import Problem
from uncliff.operators.sizes import SizeRange, row_major
from uncliff.race.grouping import group_operators


def test_shapes_that_vary_share_one_race_and_a_range():
    (group,) = group_operators(
        [profiled(product(rows, 64, 64), 1, share_of_steps=0.2) for rows in (70, 100, 90)]
    )
    assert group.leader.problem == product(100, 64, 64)
    assert group.size_range(may_grow=True) == SizeRange((35, 64, 64), (150, 64, 64))
    assert group.seen_range() == SizeRange((70, 64, 64), (100, 64, 64))
    assert group.size_range(may_grow=False).largest == (100, 64, 64)


def test_shapes_that_stay_are_raced_each_on_its_own():
    groups = group_operators([profiled(product(rows, 64, 64), 1) for rows in (70, 100)])
    assert [group.size_range(may_grow=True) for group in groups] == [None, None]


def test_a_layer_whose_sizes_keep_changing_is_raced_once_across_a_power_of_two():
    def activation(rows):
        problem = Problem(
            "gelu_backward", "cpu", (row_major("float32", (rows, 64)),) * 2, {"approximate": "none"}
        )
        return profiled(problem, 1, share_of_steps=0.2, new_size_share=1.0)

    groups = group_operators([activation(rows) for rows in (60, 100, 150, 9)])
    assert [len(group.members) for group in groups] == [3, 1]
