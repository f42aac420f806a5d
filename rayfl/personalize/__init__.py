"""Personalizers, one to a file. Any of them can follow any algorithm."""

from rayfl.core.methods import Personalizer
from rayfl.core.options import Table
from rayfl.personalize.ft import FineTune
from rayfl.personalize.lp import LinearProbe
from rayfl.personalize.lp_ft import ProbeThenTune

PERSONALIZERS = Table(
    "personalizer", Personalizer, {"ft": FineTune, "lp": LinearProbe, "lp_ft": ProbeThenTune}
)
