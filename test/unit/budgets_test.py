"""The statistics by which the overhead gate passes and fails."""

import unittest

from harness.budgets import Budget, Verdict
from harness.estimate import Estimate, estimate


class Intervals(unittest.TestCase):
    def test_ranks_are_those_of_the_sign_test(self):
        for size, low, high in ((1, 1, 1), (6, 1, 6), (8, 1, 8), (9, 2, 8), (12, 3, 10), (20, 6, 15)):
            found = estimate(list(range(size, 0, -1)))
            self.assertEqual(found, Estimate((size + 1) / 2, low, high, size))


class Verdicts(unittest.TestCase):
    def judge(self, median, low, high, quiet):
        """Against a floor of 1, and mirrored against a ceiling."""
        verdict = Budget(at_least=1).judge(Estimate(median, low, high, 9), quiet)
        self.assertEqual(verdict, Budget(at_most=-1).judge(Estimate(-median, -high, -low, 9), quiet))
        return verdict

    def test_an_interval_on_one_side_decides_whatever_the_noise(self):
        self.assertEqual(self.judge(0.8, 0.5, 0.99, quiet=False), Verdict.FAIL)
        self.assertEqual(self.judge(1.2, 1.0, 1.5, quiet=False), Verdict.PASS)

    def test_one_across_the_budget_passes_only_on_a_good_median_and_a_quiet_control(self):
        self.assertEqual(self.judge(1.1, 0.9, 1.2, quiet=True), Verdict.PASS)
        self.assertEqual(self.judge(1.1, 0.9, 1.2, quiet=False), Verdict.INCONCLUSIVE)
        self.assertEqual(self.judge(0.95, 0.9, 1.2, quiet=True), Verdict.INCONCLUSIVE)

    def test_the_gate_holds_a_missed_budget_to_where_the_figure_stands(self):
        missed, figure = Budget(at_most=1, no_worse_than=2), Estimate(1.5, 1.4, 1.6, 9)
        self.assertEqual(missed.judge(figure, quiet=True), Verdict.FAIL)
        self.assertEqual(missed.in_gate().judge(figure, quiet=True), Verdict.PASS)
        self.assertEqual(missed.in_gate().judge(Estimate(2.5, 2.4, 2.6, 9), quiet=True), Verdict.FAIL)
