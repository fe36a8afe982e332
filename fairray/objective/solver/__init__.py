"""Sinkhorn on the line. Lengths are scaled so that epsilon is 1.

`iteration` is the solver, for either cost of `gibbs`. `host` runs it compiled and to convergence (`terms`),
on samples that `cells` has compressed. `device` runs it in torch for a fixed number of steps, so that a GPU
never waits for the host. `vectors` and `band` give it each operation in both forms.

Nothing is differentiated through the iterations. A point's gradient is its weight times the mean slope of the
cost over the places that its mass goes to.
"""
