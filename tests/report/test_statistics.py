import numpy as np
import pytest
from scipy import stats

from arobust.report import statistics


def verdicts(*counts, examples=100):
    return np.array([np.arange(examples) < count for count in counts])


def test_wilsons_interval_is_newcombes_worked_example():
    assert statistics.accuracy(verdicts(81, examples=263)) == pytest.approx((81 / 263, 0.2553, 0.3662), abs=1e-4)


def test_seeds_give_a_spread_and_do_not_narrow_the_interval():
    assert statistics.accuracy(verdicts(40, 50, 60)) == pytest.approx(statistics.accuracy(verdicts(50)))
    assert statistics.seed_deviation(verdicts(40, 50, 60)) == pytest.approx(0.1)
    assert statistics.seed_deviation(verdicts(50)) is None


def test_one_seed_each_is_mcnemars_exact_test():
    first, second = verdicts(58), verdicts(50)
    second[0, 99] = True
    assert statistics.paired_p_value(first, second) == pytest.approx(2 * (1 + 9) / 2**9)
    assert statistics.paired_p_value(first, first) == 1


def test_seeds_that_agree_leave_the_paired_t_test():
    rng = np.random.default_rng(0)
    first, second = (rng.permuted(verdicts(*counts), axis=1) for counts in ((60, 60), (50, 50, 50)))
    expected = stats.ttest_rel(first.mean(0), second.mean(0)).pvalue
    assert statistics.paired_p_value(first, second) == pytest.approx(expected)


def test_endless_images_leave_welchs_test():
    first, second = (
        verdicts(*(1000 * count for count in counts), examples=10**5) for counts in ((60, 70, 65), (50, 58))
    )
    expected = stats.ttest_ind(first.mean(1), second.mean(1), equal_var=False).pvalue
    assert statistics.paired_p_value(first, second) == pytest.approx(expected, rel=0.01)


def test_a_lone_seed_is_judged_by_the_spread_of_the_other_seeds():
    """With endless images, that is Student's test."""
    first, second = (
        verdicts(*(1000 * count for count in counts), examples=10**5) for counts in ((72,), (50, 58, 54, 62, 66))
    )
    expected = stats.ttest_ind(first.mean(1), second.mean(1)).pvalue
    assert statistics.paired_p_value(first, second) == pytest.approx(expected, rel=0.01)
    assert statistics.paired_p_value(second, first) == statistics.paired_p_value(first, second)


def test_verdicts_at_the_extremes_give_sound_p_values():
    assert statistics.paired_p_value(verdicts(50), verdicts(50, 50)) == 1
    assert statistics.paired_p_value(verdicts(50), verdicts(40, 60)) == pytest.approx(1)
    assert statistics.paired_p_value(verdicts(100), verdicts(0, 0)) == pytest.approx(2 / 2**100, abs=0)
    assert statistics.paired_p_value(verdicts(1, examples=1), verdicts(0, 1, examples=1)) > 0.5
    assert 0 < statistics.paired_p_value(verdicts(9000, examples=10**4), verdicts(10, 10, examples=10**4)) < 1e-50


def share_told_apart(seeds, spreads, lead=0.0, trials=600, examples=500):
    """Simulates two architectures on images of varying difficulty. A spread is the deviation of accuracy by seed."""
    rng = np.random.default_rng(0)

    def p_value():
        ease = rng.uniform(0.1, 0.7, examples)
        first, second = (
            rng.random((count, examples)) < ease + rng.normal(mean, spread, (count, 1))
            for count, spread, mean in zip(seeds, spreads, (lead, 0), strict=True)
        )
        return statistics.paired_p_value(first, second)

    return np.mean([p_value() < statistics.LEVEL for _ in range(trials)])


# The level, plus 2.5 standard errors of a share of 600 trials.
MOST_FALSE_CLAIMS = 0.072
MORE_COUNTS = [pytest.param(seeds, marks=pytest.mark.slow) for seeds in ((1, 3), (10, 1), (2, 10), (3, 3), (5, 5))]


@pytest.mark.parametrize("spread", [0, pytest.param(0.03, marks=pytest.mark.slow), 0.1])
@pytest.mark.parametrize("seeds", [(1, 2), (1, 5), (2, 2), (2, 5), (3, 10), *MORE_COUNTS], ids=str)
def test_equal_architectures_are_seldom_told_apart(seeds, spread):
    assert share_told_apart(seeds, (spread, spread)) < MOST_FALSE_CLAIMS


def test_equally_good_weights_are_seldom_told_apart():
    assert share_told_apart((1, 1), (0, 0)) < MOST_FALSE_CLAIMS


def test_many_steady_seeds_do_not_hide_the_spread_of_a_few_noisy_ones():
    assert share_told_apart((3, 10), (0.08, 0.01)) < MOST_FALSE_CLAIMS


@pytest.mark.parametrize(("seeds", "lead"), [((1, 5), 0.15), ((2, 2), 0.2), ((3, 3), 0.12), ((3, 10), 0.1)], ids=str)
def test_a_real_difference_is_mostly_found(seeds, lead):
    assert share_told_apart(seeds, (0.01, 0.01), lead, trials=100) > 0.8


def test_holms_correction():
    assert statistics.holm([0.01, 0.04, 0.03, 0.005, 0.6]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.6])


def test_a_tie_shows_as_a_range_of_ranks():
    p_values = statistics.compare_all([verdicts(count) for count in (90, 60, 58, 20)])
    assert [statistics.possible_ranks(p_values, index) for index in range(4)] == [(1, 1), (2, 3), (2, 3), (4, 4)]
    # Alone, six wins of six are significant. Among ten comparisons they are not.
    assert statistics.compare_all([verdicts(56), verdicts(50)])[0, 1] < 0.05
    assert statistics.compare_all([verdicts(count) for count in (56, 53, 52, 51, 50)])[0, 4] > 0.05


def test_the_rank_correlation_and_its_interval():
    """By hand: rho = 1 - 6 * 6 / (7 * 48), and tanh(atanh(rho) -+ 1.96 * sqrt((1 + rho^2 / 2) / 4))."""
    found = statistics.rank_correlation([1, 2, 3, 4, 5, 6, 70], [2, 1, 4, 3, 7, 6.5, 8])
    assert found.value == pytest.approx(1 - 6 * 6 / 336)
    assert found[1:] == pytest.approx((0.2704, 0.9889), abs=1e-3)
    assert statistics.rank_correlation([1, 2, 3, 4], [1, 2, 3, 4]).low < 0  # which chance gives once in twelve
    assert statistics.rank_correlation([1, 2, 3], [1, 2, 3]) is None
    assert statistics.rank_correlation([1, 2, 3, 4], [0, 0, 0, 0]) is None
