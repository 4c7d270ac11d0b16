"""Checks and times Tandem on one GPU, with random weights in the shapes of real models.

`plan` lists the stages and their jobs. `scheduler` runs each job as a process, and `report`
collects the results. Those modules do not import torch. A job's process starts in `job`, and runs a
module of `stages`. A dry run (--rehearse) runs the same code on a CPU, at small sizes.
"""
