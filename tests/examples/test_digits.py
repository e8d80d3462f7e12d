import re

from tests.runs import ROOT


def test_the_classifier_learns_real_digits(python):
    output = python(ROOT / "examples" / "digits.py").finish()
    assert float(re.search(r"Accuracy: (\S+)", output)[1]) > 0.9
