"""Python imports this as each process of a rehearsal starts, those of `tandem serve` included."""

import sys

from tests.support import quick_interpreter

if {"decoder", "benchmarks.gpu_report.job"} & set(sys.orig_argv):
    quick_interpreter.speed_up()
