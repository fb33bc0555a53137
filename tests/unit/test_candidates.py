import numpy as np
from support.retrieval import build_grouped_pool

from shotcaller.candidates import CandidateFilter, CandidateMask, exclude_selected, merge_candidates
from shotcaller.data.example import Example


def test_the_mask_allows_the_group_of_a_query_without_its_copies():
    mask = CandidateMask(build_grouped_pool(["apple", "river", "Apple ", "apple", "stone"], "aaaba"))
    query = Example(0, "APPLE", group="a")
    assert mask.has_candidates(query)
    assert mask.get_group_indices(query).tolist() == [0, 1, 2, 4]
    assert mask.get_excluded_indices(query).tolist() == [0, 2, 3]
    assert mask.get_excluded_group_indices(query).tolist() == [0, 2]
    assert mask.count_copies(query) == 2
    assert mask.get_eligible_indices(query).tolist() == [1, 4]
    assert mask.count_eligible(query) == 2
    assert mask.mark_copies([query, Example(1, "river")]).tolist() == [True, True, True, True, False]
    first_filter, second_filter = mask.get_filters([query, Example(1, "apple!", group="b")])
    assert (first_filter.group, first_filter.excluded_indices.tolist()) == ("a", [0, 2, 3])
    assert second_filter.excluded_indices is first_filter.excluded_indices
    assert mask.filter_ranking(query, np.array([4, 2, 0, 1]), 2) == [4, 1]
    assert mask.filter_ranking(query, np.array([4, 2, 0, 1]), 1) == [4]


def test_a_query_of_an_unknown_group_has_no_candidates():
    mask = CandidateMask(build_grouped_pool(["apple"], "a"))
    query = Example(0, "river", group="b")
    assert not mask.has_candidates(query)
    assert mask.get_eligible_indices(query).tolist() == []


def test_exclude_selected_does_not_modify_its_filters():
    original = CandidateFilter("a", np.array([1]))
    (extended,) = exclude_selected([original], [{4: 0.5, 2: 0.1}])
    assert (extended.group, extended.excluded_indices.tolist()) == ("a", [1, 4, 2])
    assert original.excluded_indices.tolist() == [1]


def test_merging_breaks_ties_by_the_lower_index():
    merged = merge_candidates([{7: 2.0, 5: 1.0}, {3: 1.0, 9: 0.5}], 3)
    assert list(merged.items()) == [(7, 2.0), (3, 1.0), (5, 1.0)]
