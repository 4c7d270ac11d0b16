"""Checks and times Tandem on one GPU, with random weights in the shapes of real models.

`plan` lists the stages and their jobs. `scheduler` runs each job as a process, and `report` gathers
what they find. Those modules do not import torch. A job starts in `job`, and its work is in
`stages`.
"""
