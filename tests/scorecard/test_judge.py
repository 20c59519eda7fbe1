"""The judge must be able to say "wrong", or the scorecard proves nothing."""

from unittest import TestCase

from .judge import Answer, Claim, Expected, Verdict, cause, decide, read_claim, subject
from .report import totals
from .row import Row, Score, mesh

LOSS = cause("path.loss", "port n3/eth1")
RIGHT = "path.loss port n3/eth1"
HEALTHY = "healthy fabric"


def answer(*claims: str, seconds: float = 1) -> Answer:
    words = (claim.split(" ", 1) for claim in claims)
    return Answer(seconds, [Claim(id, subject(about)) for id, about in words], "")


def verdict(expected: Expected, *answers: Answer) -> Verdict:
    return decide(expected, answers)[0]


class Judge(TestCase):
    def test_the_time_is_that_of_the_first_right_answer(self) -> None:
        answers = [answer(HEALTHY), answer(RIGHT, seconds=2), answer(RIGHT, seconds=3)]
        self.assertEqual(decide(Expected([LOSS]), answers), (Verdict.RIGHT, answers[1]))

    def test_another_id_or_subject_or_more_blame_is_wrong_even_in_passing(self) -> None:
        for wrong in [
            answer("path.mtu port n3/eth1"),
            answer("path.loss port n3/eth2"),
            answer("path.loss port n4/eth1"),
            answer("path.loss node n3"),
            answer(RIGHT, "link.down port n1/eth1"),
        ]:
            found = verdict(Expected([LOSS]), answer(RIGHT), wrong, answer(RIGHT))
            self.assertEqual(found, Verdict.WRONG, wrong)

    def test_silence_and_a_part_of_the_truth_are_unknown(self) -> None:
        node = cause("path.loss", "node n3")
        for expected, given in [
            (Expected([LOSS]), answer(HEALTHY)),
            (Expected([LOSS]), answer()),
            (Expected([LOSS, cause("link.down", "port n1/eth1")]), answer(RIGHT)),
            (Expected([node], parts=[LOSS]), answer(RIGHT)),
        ]:
            self.assertEqual(verdict(expected, given), Verdict.UNKNOWN, given)

    def test_a_control_must_end_healthy_and_never_blame(self) -> None:
        unknown = answer("unknown fabric")
        self.assertEqual(verdict(Expected(), unknown, answer(HEALTHY)), Verdict.RIGHT)
        self.assertEqual(verdict(Expected(), answer(HEALTHY), unknown), Verdict.UNKNOWN)
        self.assertEqual(verdict(Expected(), answer(RIGHT), answer(HEALTHY)), Verdict.WRONG)
        self.assertEqual(verdict(Expected(may_be_unknown=True), unknown), Verdict.RIGHT)
        self.assertEqual(verdict(Expected(may_be_unknown=True), answer()), Verdict.UNKNOWN)

    def test_a_path_may_lack_its_ports_but_not_have_others(self) -> None:
        path = subject("path n1/eth1 n3/eth1")
        self.assertTrue(path.admits(subject("path n3 n1/eth1")))
        self.assertFalse(path.admits(subject("path n1/eth1 n3/eth2")))
        self.assertFalse(path.admits(subject("path n1/eth1 n4/eth1")))

    def test_an_address_names_its_node(self) -> None:
        about = {"kind": "SUBJECT_KIND_PATH", "node": "n1", "port": "eth1", "peer": "10.0.0.3"}
        claim = read_claim({"id": "path.mtu", "subject": about}, {"10.0.0.3": "n3"})
        self.assertEqual(str(claim), "path.mtu: path n1/eth1 n3")


class Bar(TestCase):
    def test_each_part_of_the_bar_can_be_missed(self) -> None:
        def scores(count: int, verdict: Verdict, seconds: float = 15) -> list[Score]:
            return count * [Score(Row("", "", []), mesh(LOSS), verdict, answer(seconds=seconds))]

        def control(verdict: Verdict) -> Score:
            return Score(Row("", "", []), mesh(), verdict, answer())

        good, slow = scores(19, Verdict.RIGHT), scores(1, Verdict.RIGHT, 16)
        self.assertEqual(totals(good + scores(1, Verdict.UNKNOWN), judge_time=True)[1], [])
        self.assertEqual(totals(slow, judge_time=False)[1], [])
        for bad, words in [
            (good + scores(2, Verdict.UNKNOWN), "under 95% are right"),
            (good + scores(1, Verdict.WRONG), "an answer is wrong"),
            (19 * [control(Verdict.RIGHT)] + [control(Verdict.WRONG)], "there is a false alarm"),
            (slow, "the median time is over 15 s"),
        ]:
            self.assertEqual(totals(bad, judge_time=True)[1], [words])
